{{- define "kvstore.shardSpec" }}
{{- $limit := include "kvstore.memoryLimit" . }}
{{- include "kvstore.hostNetwork" . }}
serviceAccountName: {{ include "kvstore.name" . }}
terminationGracePeriodSeconds: {{ add .Values.graceSeconds 5 }}
securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
topologySpreadConstraints: {{- include "kvstore.spread" (list . "shard") | indent 2 }}
containers:
  - name: shard
    {{- include "kvstore.container" . | nindent 4 }}
    {{- with include "kvstore.shardPorts" . | fromYaml }}
    command: {{- include "kvstore.listening" . | nindent 6 }}
    {{- end }}
    args: [serve]
    env:
      {{- range $variable, $field := dict
        "POD_IP" "status.podIP"
        "KVSTORE_POD" "metadata.name"
        "KVSTORE_ZONE" "metadata.labels['topology.kubernetes.io/zone']"
        "KVSTORE_REGION" "metadata.labels['topology.kubernetes.io/region']" }}
      {{- include "kvstore.fieldVariable" (list $variable $field) | nindent 6 }}
      {{- end }}
      {{- if ne (toString .Values.topologyFromNode) "false" }}
      {{- include "kvstore.fieldVariable" (list "KVSTORE_NODE" "spec.nodeName") | nindent 6 }}
      {{- end }}
      {{- if include "kvstore.ownRedis" . }}
      {{- include "kvstore.secretVariable" (list "REDIS_PASSWORD" (include "kvstore.secret" .) "redis-password") | nindent 6 }}
      {{- else if .Values.redis.existingSecret }}
      {{- include "kvstore.secretVariable" (list "KVSTORE_REDIS" .Values.redis.existingSecret "url") | nindent 6 }}
      {{- end }}
    ports:
      - {name: grpc, containerPort: 7400}
      - {name: frames, containerPort: 7401}
      - {name: metrics, containerPort: 9400}
    # Once, as a client would, so a wrong Redis or certificate stops a rollout at its first
    # pod. The kubelet's own gRPC probe cannot speak TLS.
    startupProbe:
      exec:
        command: [sh, -c, "kvstore status --json | grep -q '\"redis_in_touch\": true'"]
      initialDelaySeconds: 1
      periodSeconds: 2
      timeoutSeconds: 20
      failureThreshold: 300
    # These take the shard's locks, and need no Redis: its outage must not stop the tier.
    readinessProbe:
      httpGet: {path: /metrics, port: metrics}
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /metrics, port: metrics}
      timeoutSeconds: 10
      failureThreshold: 6
    resources:
      requests: {memory: {{ $limit }}}
      limits: {memory: {{ $limit }}}
    volumeMounts:
      {{- range $claim, $path := include "kvstore.drivePaths" . | fromYaml }}
      - {name: {{ $claim }}, mountPath: {{ $path }}}
      {{- end }}
      {{- if (.Values.sharedFolder).volume }}
      - {name: shared, mountPath: /shared}
      {{- end }}
{{- with (.Values.sharedFolder).volume }}
volumes:
  - {{ merge (dict "name" "shared") . | toJson }}
{{- end }}
{{- end }}

{{- /* The ports that listen on every address. On the host's network that would include any public
address of the node, so there none does. */}}
{{- define "kvstore.shardPorts" }}
{{- $given := keys .Values.env }}
{{- range .Values.extraEnv }}{{ $given = append $given .name }}{{ end }}
{{- range $flag, $port := dict "listen" 7400 "metrics" 9400 }}
{{- if not (or $.Values.hostNetwork (has (print "KVSTORE_" (upper $flag)) $given)) }}
{{ $flag }}: {{ $port }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Where each drive's claim is mounted. */}}
{{- define "kvstore.drivePaths" }}
{{- range until (include "kvstore.drives" . | int) }}
{{- $suffix := ternary "" (print "-" .) (eq . 0) }}
disk{{ $suffix }}: /data{{ $suffix }}
{{- end }}
{{- end }}

{{- $name := include "kvstore.name" . }}
{{- $labels := include "kvstore.labels" (list . "shard") }}
{{- $drives := include "kvstore.drivePaths" . | fromYaml }}
{{- $replicas := .Values.shards }}
{{- if .Values.autoscaling.enabled }}
{{- /* Left out, it would fall to 1 when autoscaling is turned on. */}}
{{- $replicas = lookup "apps/v1" "StatefulSet" .Release.Namespace $name | dig "spec" "replicas" $replicas }}
{{- end }}

{{- $variables := dict
  "KVSTORE_ID" "$(KVSTORE_POD)"
  "KVSTORE_FRAMES_PORT" "7401"
  "KVSTORE_LOG_FORMAT" "json"
  "KVSTORE_MEMORY" .Values.memory
  "KVSTORE_COPIES" (int .Values.copies)
  "KVSTORE_GRACE" (int .Values.graceSeconds)
  "KVSTORE_HANDOFF_RATE" .Values.handoffRate
  "KVSTORE_UCX" .Values.ucx
  "KVSTORE_MUTUAL_TLS" .Values.tls.mutual }}
{{- /* The brackets suit an address of either family. */}}
{{- if .Values.hostNetwork }}
{{- $_ := set $variables "KVSTORE_LISTEN" "[$(POD_IP)]:7400" }}
{{- $_ := set $variables "KVSTORE_METRICS" "[$(POD_IP)]:9400" }}
{{- else if (include "kvstore.shardPorts" . | fromYaml).listen }}
{{- $_ := set $variables "KVSTORE_ADVERTISE" "[$(POD_IP)]:7400" }}
{{- end }}
{{- $specs := list }}
{{- range $drives }}
{{- $specs = append $specs (printf "%s:%dMi" . (div (mul (include "kvstore.mib" $.Values.disk.size) 9) 10)) }}
{{- end }}
{{- with $specs }}
{{- $_ := set $variables "KVSTORE_DISK" (join "," .) }}
{{- end }}
{{- if not (dig "spare" true .Values.disk) }}
{{- $_ := set $variables "KVSTORE_SPARE" false }}
{{- end }}
{{- if (.Values.sharedFolder).volume }}
{{- $_ := set $variables "KVSTORE_BACKING" "file:///shared" }}
{{- with .Values.sharedFolder.size }}
{{- $_ := set $variables "KVSTORE_BACKING_SIZE" . }}
{{- end }}
{{- end }}
{{- with .Values.redis.prefix }}
{{- $_ := set $variables "KVSTORE_REDIS_PREFIX" . }}
{{- end }}
{{- if .Values.auth.tenants }}
{{- $_ := set $variables "KVSTORE_TENANTS" "/etc/kvstore/tokens/tenants.toml" }}
{{- end }}
{{- if not .Values.redis.existingSecret }}
{{- $own := printf "redis://:$(REDIS_PASSWORD)@%s-redis.%s.svc:6379/0" $name .Release.Namespace }}
{{- $_ := set $variables "KVSTORE_REDIS" (.Values.redis.url | default $own) }}
{{- end }}

{{- $template := include "kvstore.pod" (dict
  "root" . "component" "shard" "own" .Values "spec" (include "kvstore.shardSpec" .) "variables" $variables
  "tokens" (list "admin-token" (ternary "tenants.toml" "token" .Values.auth.tenants)) "certificate" true) | fromYaml }}
{{- /* Without this capability, root cannot open the files that the usual user has left. */}}
{{- $security := (first $template.spec.containers).securityContext }}
{{- if and (eq (toString $security.runAsUser) "0") (or $drives (.Values.sharedFolder).volume) }}
{{- $added := append (($security.capabilities).add | default list) "DAC_OVERRIDE" | uniq }}
{{- $_ := mergeOverwrite $security (dict "capabilities" (dict "add" $added)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvstore.metadata" (list . "shard" "") | nindent 2 }}
spec:
  replicas: {{ int $replicas }}
  serviceName: {{ $name }}
  # Shards that go together hand off only to those that stay. Restarts are still one at a time.
  podManagementPolicy: Parallel
  # Clients hear of a shard that is back before the next one goes.
  minReadySeconds: 3
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  # Nothing in here may depend on `shards`, or scaling would restart every pod.
  template: {{- toYaml $template | nindent 4 }}
  {{- if $drives }}
  volumeClaimTemplates:
    {{- range $claim, $_ := $drives }}
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: {{ $claim }}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.disk.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $.Values.disk.size }}}
    {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvstore.metadata" (list . "shard" "") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  # Clients dial each shard by its address. A mesh routes gRPC by the host's name and would not know
  # that one, so to a mesh these are plain TCP.
  ports:
    - {name: tcp-grpc, port: 7400, appProtocol: tcp}
    - {name: frames, port: 7401, appProtocol: tcp}
    - {name: metrics, port: 9400, appProtocol: tcp}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvstore.metadata" (list . "shard" "") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
