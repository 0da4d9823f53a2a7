web: exec tensorq gateway --host 0.0.0.0 --grpc-port 0
worker: exec tensorq worker
bulk: exec tensorq bulk worker
