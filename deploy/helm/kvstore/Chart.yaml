apiVersion: v2
name: kvstore
description: A shared KV cache tier for LLM inference
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
