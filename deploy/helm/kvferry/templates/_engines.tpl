{{/* A server's command line. Takes the root, and prefill or decode. */}}
{{- define "kvferry.serverCommand" -}}
{{- $serving := (first .).Values.serving }}
{{- $role := last . }}
{{- $server := get $serving $role }}
{{- if eq $serving.engine "vllm" -}}
- vllm
- serve
- {{ toJson $serving.model }}
- --tensor-parallel-size={{ $server.gpus }}
{{- /* It leaves room for kvferry on a GPU of 24 GB or more. */}}
- --gpu-memory-utilization=0.87
- --kv-transfer-config
- {{ dict
  "kv_connector" "KvferryConnector"
  "kv_connector_module_path" "kvferry.vllm"
  "kv_role" (ternary "kv_producer" "kv_consumer" (eq $role "prefill"))
  "kv_load_failure_policy" "recompute" | toJson | squote }}
{{- else -}}
- python3
- -m
- sglang.launch_server
- {{ printf "--model-path=%s" $serving.model | toJson }}
- --tp-size={{ $server.gpus }}
- --disaggregation-mode={{ $role }}
- --disaggregation-transfer-backend=kvferry
- --disaggregation-bootstrap-port=8998
{{- end }}
- --host=0.0.0.0
- --port=8000
{{- range $server.args }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The router's command line, which names every server. */}}
{{- define "kvferry.routerCommand" -}}
{{- $serving := .Values.serving }}
{{- $name := include "kvferry.name" . }}
{{- if eq $serving.engine "vllm" -}}
- vllm-router
- --vllm-pd-disaggregation
{{- else -}}
- python3
- -m
- sglang_router.launch_router
- --pd-disaggregation
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- range until (int (get $serving $role).replicas) }}
- --{{ $role }}
- http://{{ $name }}-{{ $role }}-{{ . }}.{{ $name }}-{{ $role }}:8000
{{- if and (eq $serving.engine "sglang") (eq $role "prefill") }}
- "8998"
{{- end }}
{{- end }}
{{- end }}
- --host=0.0.0.0
- --port=8000
{{- range $serving.router.args }}
- {{ toJson . }}
{{- end }}
{{- end }}
