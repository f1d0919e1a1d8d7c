apiVersion: v2
name: marshalyard
description: A gRPC control plane that lets teams share a GPU cluster
version: 0.1.0
appVersion: 0.1.0
# Scheduling gates, and a sleep before a pod stops.
kubeVersion: ">=1.30.0-0"
