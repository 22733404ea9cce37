{{- /* Refuses what values.schema.json cannot, or could not explain. It renders nothing. */}}
{{- $agent := .Values.agent }}
{{- $serving := .Values.serving }}
{{- $sidecar := eq .Values.mode "sidecar" }}

{{- $byte := "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])" }}
{{- $v4 := printf "^%s(\\.%s){3}(/(3[0-2]|[12]?[0-9]))?$" $byte $byte }}
{{- $v6 := "^(X(:X){7}|(X(:X)*)?::(X(:X)*)?)(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?$" | replace "X" "[0-9a-fA-F]{1,4}" }}
{{- range $agent.allowPeers }}
{{- $tooLong := and (contains "::" .) (gt (splitList "/" . | first | splitList ":" | compact | len) 7) }}
{{- if or $tooLong (not (or (regexMatch $v4 .) (regexMatch $v6 .))) }}
{{- fail (printf "agent.allowPeers has %q; give a network or an address, such as 10.0.0.0/16 or fd00::/64" .) }}
{{- end }}
{{- end }}

{{- $transports := toStrings $agent.transport }}
{{- if and (has "rdma" $transports) (has "tcp" $transports) }}
{{- fail "agent.transport can list only one of rdma and tcp" }}
{{- end }}
{{- if and (has "rdma" $transports) (not .Values.rdma.resources) }}
{{- fail "agent.transport has rdma, but rdma.resources asks for no cards; name your RDMA device plugin's resource there" }}
{{- end }}
{{- range $name, $_ := .Values.rdma.resources }}
{{- if not (regexMatch "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?/[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?$" $name) }}
{{- fail (printf "rdma.resources has %q; give the name that `kubectl describe node` shows, such as rdma/hca_shared_devices_a" $name) }}
{{- end }}
{{- end }}

{{- if eq (int $agent.port) (int $agent.metricsPort) }}
{{- fail "agent.port and agent.metricsPort must differ" }}
{{- end }}
{{- range $key := list "port" "metricsPort" }}
{{- if and $sidecar (has (int (get $agent $key)) (list 8000 8998)) }}
{{- fail (printf "agent.%s is one of the server's own ports, 8000 and 8998; choose another" $key) }}
{{- end }}
{{- end }}

{{- /* A flag would silently win over its variable. */}}
{{- $instead := dict
  "KVFERRY_IDENTITY" "identity.secretName" "KVFERRY_SOCKET_GROUP" "socketGroup"
  "KVFERRY_LISTEN" "agent.interface and agent.port" "KVFERRY_METRICS" "agent.metricsPort"
  "KVFERRY_ALLOW_PEERS" "agent.allowPeers" "KVFERRY_TRANSPORT" "agent.transport"
  "KVFERRY_DRAIN_TIMEOUT" "agent.drainSeconds" "KVFERRY_LOG_FORMAT" "agent.logFormat"
  "NVIDIA_VISIBLE_DEVICES" "gpu.access" }}
{{- range $agent.env }}
{{- if hasKey $instead .name }}
{{- fail (printf "agent.env sets %s; use %s instead" .name (get $instead .name)) }}
{{- end }}
{{- end }}
{{- range $key, $env := dict "agent.env" $agent.env "serving.env" $serving.env }}
{{- range $env }}
{{- if eq .name "KVFERRY_SOCKET" }}
{{- fail (printf "%s sets KVFERRY_SOCKET, which the chart sets for both agents and servers; leave it out" $key) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and .Values.gpu.shareNamespaces (eq (include "kvferry.gpuAccess" .) "none") }}
{{- fail "gpu.shareNamespaces is of no use to an agent that sees no GPU; set gpu.access to runtimeClass or nri" }}
{{- end }}
{{- if and $sidecar (semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail "mode=sidecar needs Kubernetes 1.29 or later" }}
{{- end }}
{{- if and $sidecar (eq (int64 $agent.sidecarUser) (int64 $serving.user)) }}
{{- fail "agent.sidecarUser and serving.user must differ, to keep the agent's key from the server" }}
{{- end }}
{{- if and (eq .Values.mode "existing") .Values.identity.certManager }}
{{- fail "identity.certManager belongs in the release that has the agents, and mode=existing has none" }}
{{- end }}

{{- if ne $serving.engine "none" }}
{{- $_ := required "serving.image is needed: build deploy/Dockerfile.engine, push it, and name it" $serving.image }}
{{- $_ = required "serving.model is needed: give a name on Hugging Face, or a path" $serving.model }}
{{- else if or $serving.image $serving.model }}
{{- fail "serving.engine is none, so no server would run; set it to vllm or sglang" }}
{{- else if and (ne .Values.mode "node") (not .Values.identity.certManager) }}
{{- fail (printf "mode=%s installs nothing without servers; set serving.engine to vllm or sglang" .Values.mode) }}
{{- end }}

{{- $volumes := list "server-home" }}
{{- range $serving.volumes }}
{{- if or (has .name $volumes) (hasPrefix "kvferry-" .name) }}
{{- fail (printf "serving.volumes has %q, a name that is taken; choose another" .name) }}
{{- end }}
{{- $volumes = append $volumes .name }}
{{- end }}
{{- range $serving.volumeMounts }}
{{- if not (has .name $volumes) }}
{{- fail (printf "serving.volumeMounts has %q, which is not in serving.volumes" .name) }}
{{- end }}
{{- end }}
