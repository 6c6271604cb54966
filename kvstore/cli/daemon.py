"""What the commands that serve until a signal do first."""

import logging
import resource

from kvstore.base.json_log import log_as_json


def prepare_to_serve(log_format: str = "text") -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if log_format == "json":
        log_as_json()
    # The usual soft limit of 1,024 descriptors is below our limits on connections and requests.
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
