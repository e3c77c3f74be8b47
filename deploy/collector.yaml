# The gateway for many hosts. It answers a shipper only once the request is in its queue on disk.
# There is no batch processor: that would answer first, and could join requests past gRPC's 4 MiB.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

extensions:
  file_storage:
    directory: /queue

exporters:
  otlp_grpc:
    endpoint: jaeger:4317
    tls:
      insecure: true
    retry_on_failure:
      max_elapsed_time: 0s  # never give up
    sending_queue:
      storage: file_storage
      queue_size: 5000  # requests of under 4 MiB each; when it is full, the shippers keep their backlog

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [otlp_grpc]
