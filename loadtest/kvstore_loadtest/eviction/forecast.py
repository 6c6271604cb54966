"""Checks a forecast and a recorded trace against real shards, and measures what they cost."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvstore.analysis.forecast.curves import forecast
from kvstore.analysis.live_traffic import LiveTraffic
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Simulation
from kvstore.analysis.trace import Request, find_block_tokens, read_trace
from kvstore.analysis.trace_recorder import TraceRecorder
from kvstore.client.connection_pool import ConnectionPool
from kvstore.local import LocalShard
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, call, sign_in
from kvstore.wire.deadline import Deadline
from kvstore_loadtest.cluster.prompts import cpu_s
from kvstore_loadtest.eviction.replay import RealTier

_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Report:
    """Hit rates by the multiple of the real size. Shares are of the shards' CPU in the replay."""

    real: dict[float, float]
    forecast: dict[float, float]
    # The recording, simulated at the real size.
    recorded_hit_rate: float
    logging_cpu_share: float
    reading_cpu_share: float
    log_bytes: int


def run_bench(
    trace: list[Request], tier_blocks: int, shards: int, rate: float, step: Callable[[str], None]
) -> Report:
    simulation = Simulation(trace, Fleet(), find_block_tokens(trace), shards)
    speed = simulation.steps[-1].at_s / len(trace) * rate

    def real_tier(scale: float) -> RealTier:
        step(f"Replaying at {scale:g} times the size")
        return RealTier(round(scale * tier_blocks), Fleet(), shards, simulation.runs, speed)

    with real_tier(1) as tier, tempfile.TemporaryDirectory() as folder:
        address, recording = Address.parse(tier.shards[0].address), Path(folder, "trace.jsonl")
        with recording.open("w") as file:
            recorder = TraceRecorder(LiveTraffic(address, Credentials(), None), file, None)
            replay_s = -_cpu_s(tier.shards)
            real = {1.0: simulation.run_on(tier).token_hit_rate}
            replay_s += _cpu_s(tier.shards)
            tier.disconnect()
            reading_s = -_cpu_s(tier.shards)
            recorder.poll(until_s=float("inf"))
            reading_s += _cpu_s(tier.shards)
        step("Forecasting")
        points = forecast(traffic := LiveTraffic(address, Credentials(), None)).memory
        logging_s = sum(map(_log_again, tier.shards))
        recorded = Simulation(read_trace(recording), Fleet(), shards=shards)
    for scale in (0.5, 2.0):
        with real_tier(scale) as tier:
            real[scale] = simulation.run_on(tier).token_hit_rate
    return Report(
        real=dict(sorted(real.items())),
        forecast={point.scale: point.hit_rate for point in points},
        recorded_hit_rate=recorded.run("placement", tier_blocks).token_hit_rate,
        logging_cpu_share=logging_s / replay_s,
        reading_cpu_share=reading_s / replay_s,
        log_bytes=traffic.size_bytes,
    )


def print_report(report: Report) -> None:
    print("Size   Real    Forecast")
    for scale, rate in report.real.items():
        print(f"{scale:<4g}  {rate:6.2%}  {report.forecast[scale]:6.2%}")
    print(f"The recorded trace simulates to {report.recorded_hit_rate:.2%}.")
    print(
        f"Keeping the {report.log_bytes:,} bytes of traffic took {report.logging_cpu_share:.2%} of "
        f"the shards' CPU, and reading them once {report.reading_cpu_share:.2%}."
    )


def _cpu_s(shards: list[LocalShard]) -> float:
    return sum(map(cpu_s, shards))


def _log_again(shard: LocalShard) -> float:
    """Sends a shard the batches that it has logged once more, and returns the CPU that it took."""
    address, batches = Address.parse(shard.address), list[pb.TrafficBatch]()
    while True:
        request = pb.TrafficRequest(first_batch=len(batches))
        reply = call(address, None, "ReadTraffic", request, pb.TrafficReply, _TIMEOUT_S)
        batches += reply.batches
        if reply.first_batch + len(reply.batches) == reply.end_batch:
            break
    deadline = Deadline.allowing(_TIMEOUT_S)
    host, offer = sign_in(address, "", deadline)
    tcp = TcpClientEnd(Address(host, offer.frames_port))
    pool = ConnectionPool.open(offer, "tcp", tcp, deadline)

    def send(batch: pb.TrafficBatch) -> None:
        traffic = pb.Traffic(log=batch.log, models=[pb.ModelStatus()])
        frame = pb.Request(heartbeat=pb.Heartbeat(traffic=traffic))
        pool.run(lambda channel, _: channel.ask(frame, "news"), deadline)

    started_s = cpu_s(shard)
    for batch in batches:
        send(batch)
    took_s = cpu_s(shard) - started_s
    pool.close()
    return took_s
