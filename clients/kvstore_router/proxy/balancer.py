"""Which replica takes a request: bookkeeping, with no I/O and no clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from kvstore_router.proxy.replica import Flight, Replica

# Until some replica has measured its own. Only their ratio decides.
_PREFILL_S_PER_TOKEN = 1e-4
_LOAD_SHARE = 0.1
# Equal replicas measure speeds this far apart under different loads, which is no reason to move.
_SCATTER = 2.0
# However little a prompt costs, decoding does too: no replica gets far more than the idlest.
_MOST_FLIGHTS_RATIO, _MOST_FLIGHTS_SLACK = 2, 8
_OVERDUE_RATIO, _OVERDUE_SLACK_S = 2.0, 1.0


@dataclass(frozen=True)
class Fit:
    """A prompt on one replica. A speed of 0 is not known."""

    recompute_tokens: int
    tier_tokens: int = 0
    queued_tokens: int = 0
    prefill_s_per_token: float = 0.0
    load_s_per_token: float = 0.0


def choose(
    among: Sequence[Replica], fits: Mapping[Replica, Fit], now: float
) -> tuple[Replica, Flight]:
    """The least delay in all: this request's first token, and what its prefill costs the others.

    The second is what spreads a hot prefix. Once its holder is busy, a load elsewhere is cheaper.
    """
    measured = [fit.prefill_s_per_token for fit in fits.values() if fit.prefill_s_per_token]
    usual_s_per_token = median(measured) if measured else _PREFILL_S_PER_TOKEN

    def delays_s(replica: Replica) -> tuple[float, float]:
        fit = fits[replica]
        prefill_s_per_token = fit.prefill_s_per_token or usual_s_per_token
        if 1 / _SCATTER < prefill_s_per_token / usual_s_per_token < _SCATTER:
            prefill_s_per_token = usual_s_per_token
        # One whose loads are slower than its prefill does not load.
        load_s_per_token = min(
            fit.load_s_per_token or prefill_s_per_token * _LOAD_SHARE, prefill_s_per_token
        )
        # Its reports lag, and our own count misses what other proxies send.
        queued_tokens = max(fit.queued_tokens, replica.backlog_tokens(now))
        own_s = (queued_tokens + fit.recompute_tokens) * prefill_s_per_token
        own_s += fit.tier_tokens * load_s_per_token
        return own_s, fit.recompute_tokens * prefill_s_per_token * replica.in_flight

    most_flights = min(one.in_flight for one in among) * _MOST_FLIGHTS_RATIO + _MOST_FLIGHTS_SLACK
    best = min(
        (one for one in among if one.in_flight < most_flights),
        key=lambda one: (sum(delays_s(one)), one.in_flight, one.chosen_at),
    )
    overdue_at = now + delays_s(best)[0] * _OVERDUE_RATIO + _OVERDUE_SLACK_S
    return best, Flight(fits[best].recompute_tokens, overdue_at)
