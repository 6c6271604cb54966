"""promtool on the rules: each alert fires for its fault, and not for a healthy shard."""

import re

import pytest
import yaml
from containers import CHART, REPOSITORY, run, tool

RULES = CHART / "files/alerts.yaml"
ALERTS = {
    rule["alert"]: rule
    for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    if "alert" in rule
}
DISK, LOOKUP = 'tier="disk"', 'operation="lookup"'
# A sample each minute for four hours, in promtool's notation, by metric and labels.
HEALTHY = {
    ("up", ""): "1x240",
    ("process_start_time_seconds", ""): "5x200 6x40",
    ("kvstore_cluster_redis_in_touch", ""): "1x236 0x3",
    ("kvstore_cluster_shards", ""): "1x240",
    ("kvstore_cluster_handing_off", ""): "1x240",
    ("kvstore_cluster_handoff_sent_blocks_total", ""): "0+9x240",
    ("kvstore_tier_readable", DISK): "1x240",
    ("kvstore_tier_io_errors_total", DISK): "0x235 1x5",
    ("kvstore_tier_damaged_blocks_total", DISK): "3x240",
    ("kvstore_tier_dropped_blocks_total", DISK): "0+4x240",
    ("kvstore_tier_over_budget_blocks_total", DISK): "0x240",
    ("kvstore_tier_written_blocks_total", DISK): "0+9x240",
    ("kvstore_request_seconds_bucket", f'{LOOKUP}, le="0.01"'): "0+1000x240",
    ("kvstore_request_seconds_bucket", f'{LOOKUP}, le="1"'): "0+1001x240",
    ("kvstore_request_seconds_bucket", f'{LOOKUP}, le="+Inf"'): "0+1001x240",
    ("kvstore_connections", ""): "3000x240",
    ("kvstore_lookup_hit_blocks_total", ""): "0+900x240",
    ("kvstore_lookup_miss_blocks_total", ""): "0+100x240",
    # This replica's lookups all come too late, but its saves still arrive.
    ("vllm:kvstore_prompt_tokens_total", 'cause="late"'): "0+900x240",
    ("vllm:kvstore_prompt_tokens_total", 'cause="new"'): "0+900x240",
    ("vllm:kvstore_saved_tokens_total", ""): "0+900x240",
}
FAULTS = [
    ("KVStoreDown KVStoreShardDown", ("up", ""), "1x220 0x20"),
    ("KVStoreDown", ("up", ""), "1x220"),
    ("KVStoreShardRestarting", ("process_start_time_seconds", ""), "5x230 6+1x10"),
    ("KVStoreRedisOutOfReach", ("kvstore_cluster_redis_in_touch", ""), "1x230 0x10"),
    ("KVStoreClusterSplit", ("kvstore_cluster_shards", 'pod="other"'), "1x240"),
    ("KVStoreHandOffStuck", ("kvstore_cluster_handoff_sent_blocks_total", ""), "7x240"),
    ("KVStoreTierFailing", ("kvstore_tier_readable", DISK), "1x220 0x20"),
    ("KVStoreTierFailing", ("kvstore_tier_io_errors_total", DISK), "0+1x240"),
    ("KVStoreBlocksDamaged", ("kvstore_tier_damaged_blocks_total", DISK), "3x220 4x20"),
    ("KVStoreWritesDropped", ("kvstore_tier_over_budget_blocks_total", DISK), "0+6x240"),
    ("KVStoreSlowLookups", ("kvstore_request_seconds_bucket", f'{LOOKUP}, le="0.01"'), "0+900x240"),
    ("KVStoreConnectionsNearLimit", ("kvstore_connections", ""), "4000x240"),
    ("KVStoreHitRateFell", ("kvstore_lookup_hit_blocks_total", ""), "0+900x180 162000x60"),
    ("KVStoreReplicaNotSharing", ("vllm:kvstore_saved_tokens_total", ""), "0+900x200 180000x40"),
]


@pytest.mark.parametrize(("firing", "series", "values"), [("", ("up", ""), "1x240"), *FAULTS])
def test_what_fires(tmp_path, firing, series, values):
    inputs = [
        {"series": f'{name}{{job="kvstore", instance="shard-0", {labels}}}', "values": samples}
        for (name, labels), samples in (HEALTHY | {series: values}).items()
    ]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "4h",
        "exp_samples": [{"labels": f'{{alertname="{n}"}}', "value": 1} for n in firing.split()],
    }
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}]
    (path := tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests})
    )
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", path)


def test_every_alert_is_well_formed_tested_and_in_the_runbook():
    assert "SUCCESS" in run(tool("promtool"), "check", "rules", "--lint-fatal", RULES)
    assert {name for firing, _, _ in FAULTS for name in firing.split()} == set(ALERTS)
    entries = re.findall(r"^## (\w+)", (REPOSITORY / "docs/runbook.md").read_text(), re.MULTILINE)
    links = [rule["annotations"]["runbook"] for rule in ALERTS.values()]
    assert links == [f"docs/runbook.md#{entry.lower()}" for entry in entries]
