apiVersion: v2
name: kvferry
description: kvferry's agents, which move LLM KV caches, and optionally vLLM or SGLang servers that use them
version: 0.1.0
appVersion: 0.1.0
