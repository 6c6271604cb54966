"""What Locust loads: the users, and what happens around a test."""

import logging
import sys
from pathlib import Path
from typing import Any

from gevent.queue import Queue
from locust import User, events
from locust.env import Environment
from locust.exception import StopTest
from locust.runners import MasterRunner, WorkerRunner

import kvstore
from kvstore.base.printable import printable
from kvstore_loadtest.users.load import Load
from kvstore_loadtest.users.replay import DEALT, Dealer, TraceReplay
from kvstore_loadtest.users.schedule import read_schedule
from kvstore_loadtest.users.served import Agent, Chat, Documents, ServedUser, urls_of
from kvstore_loadtest.users.tier import Tier


def _prepare(environment: Environment, **_: Any) -> None:
    runner, options = environment.runner, environment.parsed_options
    assert runner
    assert options
    runner.register_message(DEALT, TraceReplay.receive)
    if isinstance(runner, WorkerRunner):  # it gets its options and its users from the master
        return
    if not options.user_classes:
        implied: list[type[User]] = [TraceReplay] * bool(options.trace)
        implied += [Tier] * bool(options.tier)
        environment.user_classes = implied or [Documents, Chat, Agent]
    try:
        Load.of(options)
        if options.headless:
            _check_targets(environment)
        if options.trace:
            Dealer(environment, read_schedule(Path(options.trace)))
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {printable(str(error))}")


def _start(environment: Environment, **_: Any) -> None:
    TraceReplay.dealt = Queue()
    try:
        load = Load.of(environment.parsed_options)
        if not isinstance(environment.runner, WorkerRunner):
            _check_targets(environment)
            logging.info("These prompts come again with --seed %d", load.seed)
        if load.tier and not isinstance(environment.runner, MasterRunner):
            Tier.client = kvstore.connect(load.tier, load.transport)
    except (ValueError, OSError) as error:
        environment.process_exit_code = 1
        raise StopTest(printable(str(error))) from None


def _stop(**_: Any) -> None:
    if Tier.client:
        Tier.client.close()


def _check_targets(environment: Environment) -> None:
    load, users = Load.of(environment.parsed_options), environment.user_classes
    if any(issubclass(user, ServedUser) for user in users):
        urls_of(environment.host)
    if TraceReplay in users and not load.trace:
        raise ValueError("the user TraceReplay needs --trace FILE")
    if Tier in users and not load.tier:
        raise ValueError("the user Tier needs --tier HOST:PORT")


events.init_command_line_parser.add_listener(Load.add_to)
events.init.add_listener(_prepare)
events.test_start.add_listener(_start)
events.test_stop.add_listener(_stop)
