{{/* gpu.access, with `auto` decided. */}}
{{- define "kvferry.gpuAccess" -}}
{{- if ne .Values.gpu.access "auto" }}{{ .Values.gpu.access }}
{{- else if eq .Values.mode "sidecar" }}none
{{- else }}runtimeClass
{{- end }}
{{- end }}

{{/* The agent's container, on a node or as a sidecar. */}}
{{- define "kvferry.agent" -}}
{{- $agent := .Values.agent -}}
{{- $onNode := eq .Values.mode "node" -}}
name: kvferry
image: {{ $agent.image | quote }}
args:
  - agent
  - --identity=/etc/kvferry/identity
  - --socket-group={{ int64 .Values.socketGroup }}
  {{- /* The agent takes both IPv4 and IPv6 in brackets. */}}
  - --listen={{ $agent.interface | default "[$(OWN_IP)]" }}:{{ $agent.port }}
  - --metrics=[$(OWN_IP)]:{{ $agent.metricsPort }}
  - {{ printf "--allow-peers=%s" (join "," $agent.allowPeers) | quote }}
  - --transport={{ join "," $agent.transport }}
  - --drain-timeout={{ $agent.drainSeconds }}s
  - --log-format={{ $agent.logFormat }}
env:
  - name: OWN_IP
    valueFrom: {fieldRef: {fieldPath: {{ ternary "status.hostIP" "status.podIP" $onNode }}}}
  - {name: KVFERRY_SOCKET, value: /run/kvferry/agent.sock}
  {{- if eq (include "kvferry.gpuAccess" .) "runtimeClass" }}
  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
  {{- end }}
  {{- range $agent.env }}
  - {{ toJson . }}
  {{- end }}
ports:
  - {name: kvferry-udp, containerPort: {{ $agent.port }}, protocol: UDP}
  - {name: kvferry-tcp, containerPort: {{ $agent.port }}, protocol: TCP}
  - {name: kvferry-metrics, containerPort: {{ $agent.metricsPort }}}
startupProbe:
  httpGet: {path: /healthz, port: kvferry-metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: kvferry-metrics}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: kvferry-metrics}
  periodSeconds: 5
  timeoutSeconds: 5
{{- $cards := dict }}
{{- with .Values.rdma.resources }}{{ $cards = dict "limits" (deepCopy .) }}{{ end }}
resources: {{ merge $cards ($agent.resources | default dict) | toJson }}
securityContext:
  {{- /* The host's folder is root's, and Kubernetes makes an added capability effective for root alone. */}}
  {{- if or $onNode .Values.rdma.resources }}
  runAsUser: 0
  runAsNonRoot: false
  capabilities: {drop: [ALL], add: [IPC_LOCK]}
  {{- else }}
  runAsUser: {{ int64 $agent.sidecarUser }}
  runAsNonRoot: true
  capabilities: {drop: [ALL]}
  {{- end }}
  {{- /* Without CAP_CHOWN, even root can give the socket only to a group of its own. */}}
  runAsGroup: {{ int64 .Values.socketGroup }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
volumeMounts:
  - {name: kvferry-socket, mountPath: /run/kvferry}
  - {name: kvferry-identity, mountPath: /etc/kvferry/identity, readOnly: true}
  {{- if and .Values.gpu.shareNamespaces (not $onNode) }}
  - {name: kvferry-shm, mountPath: /dev/shm}
  {{- end }}
{{- end }}

{{/* The annotations of a pod that has an agent. */}}
{{- define "kvferry.agentAnnotations" -}}
{{- $ours := dict }}
{{- if eq .Values.mode "node" }}
{{- $ours = dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.agent.metricsPort) }}
{{- end }}
{{- if eq .Values.gpu.access "nri" }}
{{- $_ := set $ours "nvidia.cdi.k8s.io/container.kvferry" "management.nvidia.com/gpu=all" }}
{{- end }}
{{- mergeOverwrite $ours (.Values.agent.podAnnotations | default dict) | toJson }}
{{- end }}
