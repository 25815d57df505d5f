apiVersion: v2
name: roofwatch
description: Finds servers that got slower, and says by how much, since when and why
type: application
version: 0.1.0
appVersion: 0.1.0
