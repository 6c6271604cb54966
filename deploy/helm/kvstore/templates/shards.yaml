{{- $name := include "kvstore.name" . }}
{{- $labels := include "kvstore.labels" (list . "shard") }}
{{- $secret := include "kvstore.secret" . }}
{{- $replicas := .Values.shards }}
{{- if .Values.autoscaling.enabled }}
{{- /* Left out, it would fall to 1 when autoscaling is turned on. */}}
{{- $replicas = lookup "apps/v1" "StatefulSet" .Release.Namespace $name | dig "spec" "replicas" $replicas }}
{{- end }}
{{- /* The brackets suit an address of either family. */}}
{{- $env := dict
  "KVSTORE_ID" "$(KVSTORE_POD)"
  "KVSTORE_LISTEN" "[$(POD_IP)]:7400"
  "KVSTORE_FRAMES_PORT" "7401"
  "KVSTORE_METRICS" "[$(POD_IP)]:9400"
  "KVSTORE_LOG_FORMAT" "json"
  "KVSTORE_MEMORY" .Values.memory
  "KVSTORE_COPIES" (int .Values.copies)
  "KVSTORE_GRACE" (int .Values.graceSeconds)
  "KVSTORE_HANDOFF_RATE" .Values.handoffRate
  "KVSTORE_UCX" .Values.ucx
  "KVSTORE_MUTUAL_TLS" .Values.tls.mutual }}
{{- if .Values.disk.enabled }}
{{- $_ := set $env "KVSTORE_DISK" (printf "/data:%dMi" (div (mul (include "kvstore.mib" .Values.disk.size) 9) 10)) }}
{{- end }}
{{- /* Values that an earlier chart saved lack these two. */}}
{{- if not (dig "spare" true .Values.disk) }}
{{- $_ := set $env "KVSTORE_SPARE" false }}
{{- end }}
{{- with .Values.redis.prefix }}
{{- $_ := set $env "KVSTORE_REDIS_PREFIX" . }}
{{- end }}
{{- if .Values.auth.tenants }}
{{- $_ := set $env "KVSTORE_TENANTS" "/etc/kvstore/tenants/tenants.toml" }}
{{- end }}
{{- if not .Values.redis.existingSecret }}
{{- $own := printf "redis://:$(REDIS_PASSWORD)@%s-redis.%s.svc:6379/0" $name .Release.Namespace }}
{{- $_ := set $env "KVSTORE_REDIS" (.Values.redis.url | default $own) }}
{{- end }}
{{- $limit := dict "memory" (include "kvstore.memoryLimit" .) }}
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
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- include "kvstore.pod" . | nindent 6 }}
      {{- include "kvstore.placement" (list . .Values) | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.graceSeconds 5 }}
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
        {{- end }}
      containers:
        - name: shard
          image: {{ include "kvstore.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          envFrom: {{- toYaml .Values.envFrom | nindent 12 }}
          env:
            {{- range $variable, $field := dict
              "POD_IP" "status.podIP"
              "KVSTORE_POD" "metadata.name"
              "KVSTORE_ZONE" "metadata.labels['topology.kubernetes.io/zone']"
              "KVSTORE_REGION" "metadata.labels['topology.kubernetes.io/region']" }}
            {{- if not (hasKey $.Values.env $variable) }}
            - name: {{ $variable }}
              valueFrom:
                fieldRef: {fieldPath: {{ $field | quote }}}
            {{- end }}
            {{- end }}
            {{- include "kvstore.secretVariable" (list "KVSTORE_ADMIN_TOKEN" $secret "admin-token") | nindent 12 }}
            {{- if not .Values.auth.tenants }}
            {{- include "kvstore.secretVariable" (list "KVSTORE_TOKEN" $secret "token") | nindent 12 }}
            {{- end }}
            {{- if include "kvstore.ownRedis" . }}
            {{- include "kvstore.secretVariable" (list "REDIS_PASSWORD" $secret "redis-password") | nindent 12 }}
            {{- else if .Values.redis.existingSecret }}
            {{- include "kvstore.secretVariable" (list "KVSTORE_REDIS" .Values.redis.existingSecret "url") | nindent 12 }}
            {{- end }}
            {{- include "kvstore.variables" (list . true (mergeOverwrite $env .Values.env)) | indent 12 }}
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
          resources: {{- mergeOverwrite (dict "requests" (deepCopy $limit) "limits" $limit) .Values.resources | toYaml | nindent 12 }}
          securityContext: {{- mergeOverwrite (include "kvstore.confined" . | fromYaml) .Values.securityContext | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "kvstore.tlsMount" . | nindent 12 }}
            {{- if .Values.disk.enabled }}
            - {name: disk, mountPath: /data}
            {{- end }}
            {{- if .Values.auth.tenants }}
            - {name: tenants, mountPath: /etc/kvstore/tenants, readOnly: true}
            {{- end }}
      volumes:
        {{- include "kvstore.tlsVolume" (list . true) | nindent 8 }}
        {{- if .Values.auth.tenants }}
        - name: tenants
          secret:
            secretName: {{ $secret | quote }}
            items: [{key: tenants.toml, path: tenants.toml}]
        {{- end }}
  {{- if .Values.disk.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: disk
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.disk.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.disk.size }}}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvstore.metadata" (list . "shard" "") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 7400}
    - {name: frames, port: 7401}
    - {name: metrics, port: 9400}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvstore.metadata" (list . "shard" "") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
