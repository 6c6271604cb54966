{{- define "kvstore.testSpec" }}
automountServiceAccountToken: false
restartPolicy: Never
tolerations: {{ toJson .Values.tolerations }}
containers:
  - name: test
    {{- include "kvstore.container" . | nindent 4 }}
    command: [python3, -c, {{ .Files.Get "files/smoke.py" | quote }}]
    args: [{{ include "kvstore.address" . | quote }}, "{{ int .Values.shards }}"]
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 256Mi}
{{- end }}

{{- $pod := include "kvstore.pod" (dict
  "root" . "component" "test" "own" .Values.hooks "spec" (include "kvstore.testSpec" .) "tokens" (list "token")) | fromYaml }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
apiVersion: v1
kind: Pod
metadata: {{- include "kvstore.metadata" (list . "test" "-test" $pod.metadata (dict "annotations" $hook)) | nindent 2 }}
spec: {{- toYaml $pod.spec | nindent 2 }}
