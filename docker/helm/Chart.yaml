apiVersion: v2
name: ccformer
description: A self-hosted ranking service built on CCFormer
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
