# Add this to another example for RDMA straight from GPU memory, with node agents.
rdma:
  # The name is the one that your RDMA shared device plugin was given. One unit grants all of its cards.
  resources: {rdma/hca_shared_devices_a: 1}
gpu:
  shareNamespaces: true
