{{- /* Takes the root, and the values of one group of replicas. */ -}}
{{- define "kvstore.vllmSpec" }}
{{- $root := first . }}
{{- $own := last . }}
{{- $grace := dig "graceSeconds" 120 $own | int }}
{{- $settings := dict "address" (include "kvstore.address" $root) "name" "$(POD_NAME)" }}
{{- $flags := list (print "--shutdown-timeout=" $grace) }}
{{- /* Without this, vLLM will not tokenize messages and responses for the router. */}}
{{- if ($root.Values.router).enabled }}{{ $flags = prepend $flags "--enable-scale-out" }}{{ end }}
{{- if ($root.Values.events).enabled }}
{{- $_ := set $settings "events" (printf "%s-events.%s.svc:7500" (include "kvstore.name" $root) $root.Release.Namespace) }}
{{- $events := dict
  "enable_kv_cache_events" true
  "endpoint" ($root.Values.events.endpoint | default "tcp://*:5557")
  "topic" (print "kv@$(POD_IP):8000@" ($own.servedName | default $own.model)) }}
{{- $flags = concat $flags (list "--kv-events-config" (toJson $events)) }}
{{- end }}
{{- with $own.servedName }}
{{- $flags = append $flags (print "--served-model-name=" .) }}
{{- end }}
{{- $connector := dict
  "kv_connector" "KVStoreConnector"
  "kv_connector_module_path" "kvstore_vllm"
  "kv_role" "kv_both"
  "kv_connector_extra_config" (mergeOverwrite $settings ($own.connector | default dict)) }}
{{- $args := list $own.model "--port=8000" "--kv-transfer-config" (toJson $connector) }}
{{- include "kvstore.hostNetwork" $root }}
automountServiceAccountToken: false
{{- with $own.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
terminationGracePeriodSeconds: {{ add $grace 30 }}
containers:
  - name: vllm
    image: {{ $own.image | quote }}
    imagePullPolicy: {{ $root.Values.image.pullPolicy }}
    command: [vllm, serve]
    args: {{ concat $args $flags $own.args | toJson }}
    env:
      {{- include "kvstore.fieldVariable" (list "POD_NAME" "metadata.name") | nindent 6 }}
      {{- include "kvstore.fieldVariable" (list "POD_IP" "status.podIP") | nindent 6 }}
    ports:
      - {name: http, containerPort: 8000}
    readinessProbe:
      httpGet: {path: /health, port: http}
      timeoutSeconds: 5
    # Requests still arrive until routers and Services have heard that the pod is going.
    lifecycle:
      preStop:
        exec: {command: [sleep, "5"]}
    volumeMounts:
      - {name: shm, mountPath: /dev/shm}
      {{- if $own.weights }}
      - {name: weights, mountPath: /weights}
      {{- end }}
volumes:
  # For vLLM's own workers. A shard's arena needs no volume.
  - name: shm
    emptyDir: {medium: Memory}
  {{- with $own.weights }}
  - {{ merge (dict "name" "weights") . | toJson }}
  {{- end }}
{{- end }}

{{- range $component, $own := include "kvstore.models" . | fromYaml }}
{{- $labels := include "kvstore.labels" (list $ $component) }}
{{- $metadata := include "kvstore.metadata" (list $ $component (print "-" $component)) | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  {{- if not $own.scaledExternally }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # A new replica needs the GPUs of an old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "kvstore.pod" (dict
    "root" $ "component" $component "own" $own "spec" (include "kvstore.vllmSpec" (list $ $own))
    "variables" (ternary dict (dict "HF_HOME" "/weights") (empty $own.weights))
    "labels" (dict "kvstore/role" ($own.prefill | default false | ternary "prefill" "replicas"))
    "tokens" (list "token")) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    {{- /* A mesh needs every Service of a port to agree on its protocol. See router.yaml. */}}
    - {name: http, port: 8000{{ if ($.Values.router).enabled }}, appProtocol: tcp{{ end }}}
{{- end }}
