apiVersion: v2
name: hookwatch
description: Says why kube-apiserver cannot reach a webhook, while the call still hangs
type: application
version: 0.4.0
appVersion: 0.4.0
