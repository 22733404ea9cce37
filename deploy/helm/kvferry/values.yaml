# docs/kubernetes.md says how to choose these. An unknown key or a bad value is refused by name.

# Where the agents run:
#   node      one on each node, on the host's network
#   sidecar   one in each server's pod, with no host networking and no host paths
#   existing  nowhere: the servers use the node agents of another release
mode: node

imagePullSecrets: []  # such as [{name: registry}]

# Members of this group may use an agent's socket. Give it to your engines' pods alone.
socketGroup: 7470

identity:
  # The Secret that has ca.crt, tls.crt and tls.key.
  secretName: kvferry-identity
  # Whether cert-manager makes and renews that Secret, under an authority for kvferry alone.
  certManager: false

agent:
  # Build deploy/Dockerfile, push it, and name it here.
  image: kvferry:0.1.0
  # auto, or one of rdma, tls, plain, quic and tcp, or a list of those in order of preference.
  transport: auto
  # The interface at which other agents reach this one. Empty means the node's address, or a sidecar's pod's.
  interface: ""
  # For other agents, over both UDP and TCP.
  port: 7470
  # For Prometheus and the health checks.
  metricsPort: 9470
  # The networks that an agent may dial. Narrow these to your nodes' network, or for sidecars your pods'.
  allowPeers: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7"]
  # How long open transfers may go on after an agent is told to stop.
  drainSeconds: 30
  logFormat: json
  # Any other setting of docs/configuration.md, such as [{name: KVFERRY_SILENCE, value: 5s}].
  env: []
  # Buffers in host memory count as the agent's. `kvferry status` shows their size.
  resources:
    requests: {cpu: "2", memory: 4Gi}
  # For the pod that the agent is in, such as Multus' k8s.v1.cni.cncf.io/networks.
  podAnnotations: {}
  # The user of a sidecar that has no RDMA cards. Other agents are root, with no capability but IPC_LOCK.
  sidecarUser: 65532
  # These three place node agents. Empty, the selector takes the GPU Operator's GPU nodes, or
  # with gpu.access=none every node.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: ""

gpu:
  # How an agent sees all of its node's GPUs without taking one from the engines:
  #   runtimeClass  through NVIDIA's container runtime
  #   nri           through the GPU Operator's NRI plugin, which replaces that runtime
  #   none          not at all, which is enough without RDMA
  #   auto          runtimeClass for a node agent, and none for a sidecar
  access: auto
  runtimeClass: nvidia
  # Puts agents and servers in the same PID and IPC namespaces, so that they can share GPU memory.
  # With node agents, those are the host's.
  shareNamespaces: false

rdma:
  # What the agent asks of your RDMA device plugin, such as {rdma/hca_shared_devices_a: 1}.
  resources: {}

# Prefill servers, decode servers and a router. ../examples has whole settings for each engine.
serving:
  # none, vllm or sglang
  engine: none
  # The engine with kvferry and its router: build deploy/Dockerfile.engine.
  image: ""
  # A name on Hugging Face, or a path in one of the volumes.
  model: ""
  # The user of the servers and the router.
  user: 2000
  # `gpus` is also the server's tensor-parallel size. `args` come last on its command line.
  prefill: {replicas: 1, gpus: 1, args: []}
  decode: {replicas: 1, gpus: 1, args: []}
  router: {args: []}
  # The rest is for both prefill and decode.
  env: []
  resources: {}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
