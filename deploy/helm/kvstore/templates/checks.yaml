{{- /* Values that contradict each other, which the schema cannot explain. */ -}}
{{- with .Values }}
{{- if and .auth.tenants (not .auth.existingSecret) }}
{{- fail "auth.tenants needs auth.existingSecret, with the key tenants.toml" }}
{{- end }}
{{- if and (or .tls.mutual .tls.existingSecret .tls.name) (not .tls.enabled) }}
{{- fail "tls.mutual, tls.existingSecret and tls.name need tls.enabled" }}
{{- end }}
{{- if and .redis.url .redis.existingSecret }}
{{- fail "give redis.url or redis.existingSecret, not both" }}
{{- end }}
{{- if and .hostNetwork .networkPolicy.enabled }}
{{- fail "a network policy cannot select pods on the host's network: set networkPolicy.enabled=false" }}
{{- end }}
{{- if and .autoscaling.enabled (gt (int .shards) (int .autoscaling.maxShards)) }}
{{- fail "shards is the autoscaler's minimum, so it must not be over autoscaling.maxShards" }}
{{- end }}
{{- if and .vllm.enabled (not .vllm.model) }}
{{- fail "vllm.enabled needs vllm.model" }}
{{- end }}
{{- if and (.sharedFolder).size (not (.sharedFolder).volume) }}
{{- fail "sharedFolder.size needs sharedFolder.volume" }}
{{- end }}
{{- if and (.sharedFolder).volume (hasKey .env "KVSTORE_BACKING") }}
{{- fail "a shard has one backing store: give sharedFolder.volume or env.KVSTORE_BACKING, not both" }}
{{- end }}
{{- $models := include "kvstore.models" $ | fromYaml }}
{{- range $component, $own := $models }}
{{- $key := trimPrefix "vllm-" $component }}
{{- if not $own.model }}
{{- fail (printf "models.%s needs a model" $key) }}
{{- end }}
{{- $name := print (include "kvstore.name" $) "-" $component }}
{{- if gt (len $name) 63 }}
{{- fail (printf "models.%s would have the Service %s, which is over 63 characters: shorten the key or set fullnameOverride" $key $name) }}
{{- end }}
{{- if and $own.prefill (not ($.Values.router).enabled) }}
{{- fail (printf "the prefill replicas of %s need router.enabled" $own.model) }}
{{- end }}
{{- end }}
{{- if and (.bridge).enabled (not .bridge.workers) }}
{{- fail "bridge.enabled needs bridge.workers" }}
{{- end }}
{{- if and (.router).enabled (not $models) (not .router.args) }}
{{- fail "router.enabled needs replicas: set vllm.enabled or models, or name your own in router.args" }}
{{- end }}
{{- end }}
