{{- /* The first worker is published on port 6001 with its replay on 7001, and so on. */ -}}
{{- define "kvstore.bridgeSpec" }}
automountServiceAccountToken: false
tolerations: {{ toJson .Values.tolerations }}
securityContext: {fsGroup: 10001}
containers:
  - name: bridge
    {{- include "kvstore.container" . | nindent 4 }}
    command: {{- include "kvstore.listening" (dict "metrics" 9400) | nindent 6 }}
    args:
      - dynamo
      - --tier={{ include "kvstore.address" . }}
      - --state=/state/chains
      {{- range $index, $worker := .Values.bridge.workers }}
      {{- $parts := list }}
      {{- range $key, $value := $worker }}
      {{- $parts = append $parts (print $key "=" $value) }}
      {{- end }}
      - {{ printf "--worker=%s,publish=tcp://*:%d,publish-replay=tcp://*:%d" (join "," $parts) (add 6001 $index) (add 7001 $index) | toJson }}
      {{- end }}
    env: {{- include "kvstore.fieldVariable" (list "POD_IP" "status.podIP") | nindent 6 }}
    ports:
      - {name: metrics, containerPort: 9400}
    readinessProbe:
      httpGet: {path: /metrics, port: metrics}
      timeoutSeconds: 5
    resources:
      requests: {cpu: 250m, memory: 1Gi}
      limits: {memory: 4Gi}
    volumeMounts:
      - {name: state, mountPath: /state}
volumes:
  - {{ merge (dict "name" "state") (.Values.bridge.state | default (dict "emptyDir" dict)) | toJson }}
{{- end }}

{{- if (.Values.bridge).enabled }}
{{- $labels := include "kvstore.labels" (list . "bridge") }}
{{- $metadata := include "kvstore.metadata" (list . "bridge" "-bridge") | nindent 2 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  replicas: 1
  # The next one reads the state that this one writes as it stops.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "kvstore.pod" (dict
    "root" . "component" "bridge" "own" .Values.bridge "spec" (include "kvstore.bridgeSpec" .)
    "tokens" (list "token")) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: metrics, port: 9400}
    {{- range $index, $_ := .Values.bridge.workers }}
    - {name: publish-{{ add1 $index }}, port: {{ add 6001 $index }}, appProtocol: tcp}
    - {name: replay-{{ add1 $index }}, port: {{ add 7001 $index }}, appProtocol: tcp}
    {{- end }}
{{- end }}
