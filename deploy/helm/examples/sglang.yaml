# SGLang on three GPUs: a prefill server on one and a decode server on two, behind sglang-router.
# docs/kubernetes.md has the commands. Add `--set mode=sidecar` for an agent in each server's pod.
serving:
  engine: sglang
  image: kvferry-sglang:0.1.0
  model: Qwen/Qwen3-8B
  # SGLang does not count kvferry's buffers, so these leave it some room.
  prefill:
    args: [--mem-fraction-static=0.8]
  decode:
    gpus: 2
    args: [--mem-fraction-static=0.8]
  resources:
    requests: {cpu: "8", memory: 48Gi}
