{{/* What the pods of all components have in common. */}}

{{/* A pod's metadata and spec, with the operator's values laid over the chart's. It takes a dict:

  root, component
  own          the operator's values for this component
  spec         YAML for a pod with one container
  variables    plain variables for that container
  labels       further labels
  tokens       the keys of the token secret that the pod gets
  certificate  whether the pod gets the TLS certificate, and not only the authority
*/}}
{{- define "kvstore.pod" -}}
{{- $values := .root.Values -}}
{{- $own := .own | default dict | deepCopy -}}
{{- $spec := fromYaml .spec -}}
{{- with $spec.Error }}{{ fail . }}{{ end -}}
{{- $container := first $spec.containers -}}
{{- $access := dict -}}
{{- if .tokens -}}
{{- $access = include "kvstore.access" . | fromYaml -}}
{{- end -}}

{{- /* Service links would set KVSTORE_* and VLLM_* variables. */ -}}
{{- $_ := set $spec "enableServiceLinks" false -}}
{{- with $values.imagePullSecrets }}{{ $_ := set $spec "imagePullSecrets" . }}{{ end -}}
{{- range $key, $value := pick $own "affinity" "initContainers" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" "topologySpreadConstraints" -}}
{{- if $value }}{{ $_ := set $spec $key $value }}{{ end -}}
{{- end -}}
{{- $_ := set $spec "securityContext" (mergeOverwrite ($spec.securityContext | default dict) ($own.podSecurityContext | default dict)) -}}
{{- range list "resources" "securityContext" -}}
{{- $_ := set $container . (mergeOverwrite (get $container . | default dict) (get $own . | default dict)) -}}
{{- end -}}

{{- /* The operator's variables replace the chart's. Plain ones come last, so they can use the others. */ -}}
{{- $plain := mergeOverwrite ($access.variables | default dict) (.variables | default dict) ($own.env | default dict) -}}
{{- $given := keys ($own.env | default dict) -}}
{{- range $own.extraEnv -}}
{{- $given = append $given .name -}}
{{- $_ := unset $plain .name -}}
{{- end -}}
{{- $env := list -}}
{{- range concat ($container.env | default list) ($access.env | default list) -}}
{{- if has .name $given -}}
{{- /* A token file would win over the operator's token. */ -}}
{{- $file := print .name "_FILE" -}}
{{- if not (has $file $given) }}{{ $_ := unset $plain $file }}{{ end -}}
{{- else -}}
{{- $env = append $env . -}}
{{- end -}}
{{- end -}}
{{- $env = concat $env ($own.extraEnv | default list) -}}
{{- range $name, $value := $plain -}}
{{- $env = append $env (dict "name" $name "value" (toString $value)) -}}
{{- end -}}
{{- $_ := set $container "env" $env -}}
{{- with $own.envFrom }}{{ $_ := set $container "envFrom" . }}{{ end -}}

{{- with concat ($container.volumeMounts | default list) ($access.volumeMounts | default list) ($own.extraVolumeMounts | default list) -}}
{{- $_ := set $container "volumeMounts" . -}}
{{- end -}}
{{- with concat ($spec.volumes | default list) ($access.volumes | default list) ($own.extraVolumes | default list) -}}
{{- $_ := set $spec "volumes" . -}}
{{- end -}}
{{- $_ := set $spec "containers" (prepend ($own.extraContainers | default list) $container) -}}

{{- $labels := merge (include "kvstore.labels" (list .root .component) | fromYaml) (.labels | default dict) ($own.podLabels | default dict) ($values.commonLabels | default dict) -}}
{{- $annotations := merge dict ($own.podAnnotations | default dict) ($values.commonAnnotations | default dict) -}}
{{- toYaml (dict "metadata" (dict "labels" $labels "annotations" $annotations) "spec" $spec) -}}
{{- end }}

{{/* The tokens and TLS of a pod. Takes the same dict.

They are whole volumes, which the kubelet keeps up to date. Images of release 0.1.0 read a token only
from its variable, so that is set too. Later ones prefer the file. */}}
{{- define "kvstore.access" -}}
{{- $root := .root -}}
{{- $secret := include "kvstore.secret" $root -}}
{{- $variables := dict "token" "KVSTORE_TOKEN" "admin-token" "KVSTORE_ADMIN_TOKEN" -}}
env:
  {{- range $key := .tokens }}
  {{- with get $variables $key }}
  {{- include "kvstore.secretVariable" (list . $secret $key) | nindent 2 }}
  {{- end }}
  {{- end }}
variables:
  {{- range $key := .tokens }}
  {{- with get $variables $key }}
  {{ . }}_FILE: /etc/kvstore/tokens/{{ $key }}
  {{- end }}
  {{- end }}
  {{- if $root.Values.tls.enabled }}
  KVSTORE_TLS_CA: /etc/kvstore/tls/ca.crt
  KVSTORE_TLS_NAME: {{ include "kvstore.tlsName" $root | quote }}
  {{- if or .certificate $root.Values.tls.mutual }}
  KVSTORE_TLS_CERT: /etc/kvstore/tls/tls.crt
  KVSTORE_TLS_KEY: /etc/kvstore/tls/tls.key
  {{- end }}
  {{- end }}
volumeMounts:
  - {name: tokens, mountPath: /etc/kvstore/tokens, readOnly: true}
  {{- if $root.Values.tls.enabled }}
  - {name: tls, mountPath: /etc/kvstore/tls, readOnly: true}
  {{- end }}
volumes:
  - name: tokens
    secret:
      secretName: {{ quote $secret }}
      items:
        {{- range .tokens }}
        - {key: {{ . }}, path: {{ . }}}
        {{- end }}
  {{- if $root.Values.tls.enabled }}
  - name: tls
    secret:
      secretName: {{ include "kvstore.tlsSecret" $root | quote }}
      {{- if not (or .certificate $root.Values.tls.mutual) }}
      items: [{key: ca.crt, path: ca.crt}]
      {{- end }}
  {{- end }}
{{- end }}

{{/* The image of a container that runs kvstore, and its confinement. */}}
{{- define "kvstore.container" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- include "kvstore.confined" . | nindent 2 }}
{{- end }}

{{- define "kvstore.confined" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A command that runs kvstore with the container's arguments. Takes ports by their flags.

They listen on every address of the pod, because `kubectl port-forward` dials loopback. How to say
that depends on the family of POD_IP, as a node may have no IPv6 at all. */}}
{{- define "kvstore.listening" -}}
- sh
- -c
- 'case $POD_IP in *:*) any="[::]" ;; *) any=0.0.0.0 ;; esac; exec kvstore "$@"{{ range $flag, $port := . }} "--{{ $flag }}=$any:{{ $port }}"{{ end }}'
- kvstore
{{- end }}

{{- define "kvstore.hostNetwork" -}}
{{- if .Values.hostNetwork -}}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- end }}

{{/* Takes the root and a component, whose pods should not fail together. */}}
{{- define "kvstore.spread" -}}
{{- $labels := include "kvstore.labels" . -}}
{{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
- topologyKey: {{ . }}
  maxSkew: 1
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- end }}

{{/* Takes a variable's name, a secret and its key. */}}
{{- define "kvstore.secretVariable" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . }}}
{{- end }}

{{/* Takes a variable's name and a field of the pod. */}}
{{- define "kvstore.fieldVariable" -}}
- name: {{ first . }}
  valueFrom:
    fieldRef: {fieldPath: {{ last . | quote }}}
{{- end }}
