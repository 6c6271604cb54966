{{- /* A pod makes the secrets that are missing, so nothing random is rendered. */ -}}
{{- define "kvstore.secretsSpec" }}
{{- $root := first . }}
serviceAccountName: {{ include "kvstore.name" $root }}-secrets
restartPolicy: OnFailure
tolerations: {{ toJson $root.Values.tolerations }}
containers:
  - name: secrets
    {{- include "kvstore.container" $root | nindent 4 }}
    command: [python3, -c, {{ $root.Files.Get "files/make_secrets.py" | quote }}]
    args: [{{ toJson (last .) | quote }}]
    resources:
      requests: {cpu: 50m, memory: 64Mi}
      limits: {memory: 256Mi}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
volumes:
  - name: tmp
    emptyDir: {medium: Memory}
{{- end }}

{{- $wanted := list }}
{{- if not .Values.auth.existingSecret }}
{{- $wanted = append $wanted (include "kvstore.metadata" (list . "shard" "") | fromYaml) }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $for := dict "annotations" (dict "kvstore/tls-name" (include "kvstore.tlsName" .)) }}
{{- $wanted = append $wanted (include "kvstore.metadata" (list . "shard" "-tls" $for) | fromYaml) }}
{{- end }}

{{- $missing := list }}
{{- $names := list }}
{{- range $metadata := $wanted }}
{{- $found := lookup "v1" "Secret" $.Release.Namespace $metadata.name }}
{{- $for := dig "annotations" "kvstore/tls-name" "" $metadata }}
{{- if or (not $found) (ne $for (dig "metadata" "annotations" "kvstore/tls-name" "" $found)) }}
{{- $missing = append $missing $metadata }}
{{- $names = append $names $metadata.name }}
{{- else if dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found }}
{{- /* Release 0.1.0 rendered this one, and Helm would delete it if it were left out. */}}
---
apiVersion: v1
kind: Secret
metadata: {{- toYaml $metadata | nindent 2 }}
type: {{ $found.type }}
data: {{- toYaml $found.data | nindent 2 }}
{{- end }}
{{- end }}

{{- if $missing }}
{{- $name := print (include "kvstore.name" .) "-secrets" }}
{{- $hook := dict "annotations" (dict
  "helm.sh/hook" "pre-install,pre-upgrade"
  "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded") }}
{{- $metadata := include "kvstore.metadata" (list . "secrets" "-secrets" $hook) | nindent 2 }}
{{- /* A mesh's sidecar would keep the pod from ever finishing. */}}
{{- $pod := include "kvstore.pod" (dict
  "root" . "component" "secrets" "own" .Values.hooks "spec" (include "kvstore.secretsSpec" (list . $missing))
  "labels" (dict "sidecar.istio.io/inject" "false")) | fromYaml }}
{{- $last := dict "annotations" (dict "helm.sh/hook-weight" "1" "linkerd.io/inject" "disabled") }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, update], resourceNames: {{ toJson $names }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata: {{- include "kvstore.metadata" (list . "secrets" "-secrets" $pod.metadata $hook $last) | nindent 2 }}
spec: {{- toYaml $pod.spec | nindent 2 }}
{{- end }}
