# One agent on each node. Workers mount the host's /run/kvferry, and must run as root, as the agent does.
# The chart in deploy/helm also has workers that are not root, and a sidecar form: see docs/kubernetes.md.
# Checked against Kubernetes' schemas. Not run: it has not been applied to a cluster.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvferry
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvferry}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvferry}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9470"}
    spec:
      # Tickets then stay valid addresses across restarts, and RoCE sees the node's interfaces.
      hostNetwork: true
      # For rings in GPU memory, set these three, and the last two in the workers' pods as well. Without them,
      # rings are in pinned host memory. With the GPU Operator's NRI plugin, see docs/kubernetes.md instead.
      # runtimeClassName: nvidia
      # hostIPC: true
      # hostPID: true
      automountServiceAccountToken: false
      # Longer than the drain timeout.
      terminationGracePeriodSeconds: 40
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          # Build deploy/Dockerfile, push it, and name it here.
          image: kvferry:0.1.0
          args: [agent]
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            # With IPv6, write "[$(NODE_IP)]:7470".
            - {name: KVFERRY_LISTEN, value: "$(NODE_IP):7470"}
            - {name: KVFERRY_METRICS, value: "$(NODE_IP):9470"}
            - {name: KVFERRY_ALLOW_PEERS, value: 10.0.0.0/8}
            # auto is rdma, then tls, then quic. For RDMA, ask for the cards under `limits`.
            - {name: KVFERRY_TRANSPORT, value: auto}
            - {name: KVFERRY_DRAIN_TIMEOUT, value: 30s}
            - {name: KVFERRY_LOG_FORMAT, value: json}
            # Shows the agent every GPU without taking one from the workers, but only under NVIDIA's runtime.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            # The nodes' firewall must pass both: UDP for control and quic, and TCP for tls, plain and rdma's rails.
            - {name: peers, containerPort: 7470, protocol: UDP}
            - {name: peers-tcp, containerPort: 7470, protocol: TCP}
            - {name: metrics, containerPort: 9470}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # Rings in host memory count as the agent's. `kvferry status` shows their size.
            requests: {cpu: "2", memory: 4Gi}
            # limits: {rdma/hca_shared_devices_a: 1}    # the name that your RDMA device plugin gives
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvferry}
            - {name: identity, mountPath: /etc/kvferry/identity, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/kvferry, type: DirectoryOrCreate}
        - name: identity
          secret: {secretName: kvferry-identity, defaultMode: 256} # 0400
