version: v2
clean: true
inputs:
  - directory: ../../../proto
  # For the details of errors.
  - directory: node_modules/google-proto-files/google/rpc
    paths:
      - node_modules/google-proto-files/google/rpc/status.proto
      - node_modules/google-proto-files/google/rpc/error_details.proto
plugins:
  - local: node_modules/.bin/protoc-gen-ts_proto
    out: generated
    strategy: all
    opt: [outputServices=grpc-js, importSuffix=.js, env=node, forceLong=string]
