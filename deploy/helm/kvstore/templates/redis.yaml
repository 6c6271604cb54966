{{- define "kvstore.redisSpec" }}
automountServiceAccountToken: false
tolerations: {{ toJson .Values.tolerations }}
containers:
  - name: redis
    image: {{ .Values.redis.image | quote }}
    command: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD)]
    env: {{- include "kvstore.secretVariable" (list "REDIS_PASSWORD" (include "kvstore.secret" .) "redis-password") | nindent 6 }}
    ports:
      - {name: redis, containerPort: 6379}
    readinessProbe:
      tcpSocket: {port: redis}
      periodSeconds: 2
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 128Mi}
    securityContext: {{- include "kvstore.confined" . | nindent 6 }}
{{- end }}

{{- /* It keeps nothing: the shards fill an empty one again. */}}
{{- if include "kvstore.ownRedis" . }}
{{- $labels := include "kvstore.labels" (list . "redis") }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvstore.metadata" (list . "redis" "-redis") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would be two clusters.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "kvstore.pod" (dict "root" . "component" "redis" "own" .Values.redis "spec" (include "kvstore.redisSpec" .)) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvstore.metadata" (list . "redis" "-redis") | nindent 2 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: redis, port: 6379, appProtocol: tcp}
{{- end }}
