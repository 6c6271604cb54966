# For a scrape job named kvstore. The chart puts its own job and namespace in that matcher's place.
groups:
  - name: kvstore
    rules:
      - alert: KVStoreDown
        expr: absent(up{job="kvstore"}) or max by (job, namespace) (up{job="kvstore"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No shard answers, so replicas recompute every prompt.
          runbook: docs/runbook.md#kvstoredown
      - alert: KVStoreShardDown
        expr: up{job="kvstore"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          runbook: docs/runbook.md#kvstoresharddown
      - alert: KVStoreShardRestarting
        expr: changes(process_start_time_seconds{job="kvstore"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting."
          runbook: docs/runbook.md#kvstoreshardrestarting
      - alert: KVStoreRedisOutOfReach
        expr: min by (job, namespace) (kvstore_cluster_redis_in_touch{job="kvstore"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Shards cannot reach Redis, so none can join or hand off.
          runbook: docs/runbook.md#kvstoreredisoutofreach
      - alert: KVStoreClusterSplit
        expr: |
          min by (job, namespace) (kvstore_cluster_shards{job="kvstore"})
            < count by (job, namespace) (kvstore_cluster_shards{job="kvstore"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More shards are running than some of them can see.
          runbook: docs/runbook.md#kvstoreclustersplit
      - alert: KVStoreHandOffStuck
        expr: |
          kvstore_cluster_handing_off{job="kvstore"} == 1
            and rate(kvstore_cluster_handoff_sent_blocks_total{job="kvstore"}[5m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has blocks to hand off and sends none."
          runbook: docs/runbook.md#kvstorehandoffstuck
      - alert: KVStoreTierFailing
        expr: |
          kvstore_tier_readable{job="kvstore"} == 0
            or rate(kvstore_tier_io_errors_total{job="kvstore"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} is failing."
          runbook: docs/runbook.md#kvstoretierfailing
      - alert: KVStoreBlocksDamaged
        expr: increase(kvstore_tier_damaged_blocks_total{job="kvstore"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} has lost blocks to damage."
          runbook: docs/runbook.md#kvstoreblocksdamaged
      - alert: KVStoreWritesDropped
        expr: |
          rate(kvstore_tier_dropped_blocks_total{job="kvstore"}[10m])
            + rate(kvstore_tier_over_budget_blocks_total{job="kvstore"}[10m])
            > rate(kvstore_tier_written_blocks_total{job="kvstore"}[10m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} drops most writes."
          runbook: docs/runbook.md#kvstorewritesdropped
      - alert: KVStoreSlowLookups
        expr: |
          histogram_quantile(0.99, sum by (job, namespace, instance, le) (
            rate(kvstore_request_seconds_bucket{job="kvstore", operation="lookup"}[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One lookup in 100 takes {{ $labels.instance }} over 50 ms."
          runbook: docs/runbook.md#kvstoreslowlookups
      - alert: KVStoreConnectionsNearLimit
        expr: kvstore_connections{job="kvstore"} > 0.85 * 4096
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} of its 4,096 connections in use."
          runbook: docs/runbook.md#kvstoreconnectionsnearlimit
      - record: kvstore:lookup_hit_ratio:rate15m
        # Only under traffic: over a block a second.
        expr: |
          sum by (job, namespace) (rate(kvstore_lookup_hit_blocks_total{job="kvstore"}[15m]))
            / (sum by (job, namespace) (rate(kvstore_lookup_hit_blocks_total{job="kvstore"}[15m])
              + rate(kvstore_lookup_miss_blocks_total{job="kvstore"}[15m])) > 1)
      - alert: KVStoreHitRateFell
        expr: |
          kvstore:lookup_hit_ratio:rate15m{job="kvstore"}
            < avg_over_time(kvstore:lookup_hit_ratio:rate15m{job="kvstore"}[1d]) / 2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The hit rate is under half of the last day's.
          runbook: docs/runbook.md#kvstorehitratefell
      - alert: KVStoreReplicaNotSharing
        # This reads vLLM's own metrics, because the tier hears nothing from such a replica.
        expr: |
          sum by (job, namespace, instance) (
            rate(vllm:kvstore_prompt_tokens_total{cause=~"lost_shard|late|unshared"}[10m]))
            / sum by (job, namespace, instance) (
              rate(vllm:kvstore_prompt_tokens_total{cause!~"engine|new"}[10m])) > 0.95
          unless sum by (job, namespace, instance) (rate(vllm:kvstore_saved_tokens_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves prompts, but neither loads nor saves any."
          runbook: docs/runbook.md#kvstorereplicanotsharing
