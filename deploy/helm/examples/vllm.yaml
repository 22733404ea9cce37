# vLLM on three GPUs: two prefill servers and one decode server, behind vllm-router.
# docs/kubernetes.md has the commands. Add `--set mode=sidecar` for an agent in each server's pod.
serving:
  engine: vllm
  image: kvferry-vllm:0.1.0
  model: Qwen/Qwen3-8B
  prefill:
    replicas: 2
    args: [--max-model-len=16384]
  decode:
    args: [--max-model-len=16384]
  resources:
    requests: {cpu: "4", memory: 32Gi}
  env:
    # Only a gated model needs this Secret.
    - name: HF_TOKEN
      valueFrom: {secretKeyRef: {name: hugging-face, key: token, optional: true}}
