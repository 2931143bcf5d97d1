# Jobs that both `load` (load.rs) and a real API server (tests/e2e) must refuse, in words that hold
# everything in `says`. Each `spec` is laid over one that has only a valid template.
- {spec: {chunks: {size: 32MB}}, says: [spec.chunks.size, such as 32Mi, no B]}
- {spec: {chunks: {size: 32m}}, says: [spec.chunks.size, millibytes, 32Mi]}
- {spec: {chunks: {size: 255}}, says: [spec.chunks.size, from 256 bytes to 2Gi]}
- {spec: {chunks: {size: "32"}}, says: [spec.chunks.size, from 256 bytes to 2Gi]}
- {spec: {chunks: {size: 2.1Gi}}, says: [spec.chunks.size, from 256 bytes to 2Gi]}
- {spec: {chunks: {size: 999999999999999999Pi}}, says: [spec.chunks.size, from 256 bytes to 2Gi]}
- {spec: {chunks: {cacheSize: 256m}}, says: [spec.chunks.cacheSize, millibytes]}
- {spec: {chunks: {cacheSize: -1}}, says: [spec.chunks.cacheSize, such as 32Mi]}
- {spec: {chunks: {cacheSize: -1Mi}}, says: [spec.chunks.cacheSize, such as 32Mi]}
- {spec: {chunks: {cacheSize: Auto}}, says: [spec.chunks.cacheSize, must be auto]}
- {spec: {chunks: {cachesize: 1Gi}}, says: [spec.chunks.cachesize, unknown field]}
- {spec: {replica: 2}, says: [spec.replica, unknown field]}
- {spec: {replicas: 0}, says: [spec.replicas, "1"]}
- {spec: {replicas: 1025}, says: [spec.replicas, "1024"]}
- {spec: {replicas: two}, says: [spec.replicas, must be]}
- {spec: {ranksPerPod: 17}, says: [spec.ranksPerPod, "16"]}
- {spec: {gpu: {deviceClassName: gpu.nvidia.com}}, says: [spec.gpu, 'only used with device: cuda']}
- spec:
    device: cuda
    template: {spec: {containers: [{name: a, command: [a], resources: {limits: {nvidia.com/gpu: 2}}}]}}
  says: [spec.template, one GPU for each of ranksPerPod]
- spec:
    device: cuda
    gpu: {deviceClassName: gpu.nvidia.com}
    template: {spec: {containers: [{name: a, command: [a], resources: {requests: {nvidia.com/gpu: '1'}}}]}}
  says: [spec.template, remove nvidia.com/gpu]
- {spec: {device: CPU}, says: [spec.device, 'supported values: "cpu", "cuda"']}
- {spec: {precision: float16}, says: [spec.precision, '"fp32", "bf16", "fp16"']}
- {spec: {offload: {device: CPU}}, says: [spec.offload.device, 'supported values: "none", "cpu", "nvme"']}
- {spec: {offload: {parameters: true}}, says: [spec.offload, set device to nvme]}
- {spec: {offload: {device: cpu, path: /scratch}}, says: [spec.offload, 'only used with device: nvme']}
- {spec: {offload: {volume: {emptyDir: {}}}}, says: [spec.offload, 'only used with device: nvme']}
- {spec: {ioPool: {size: 0}}, says: [spec.ioPool.size, '1']}
- {spec: {ioPool: {bufferSize: 8MB}}, says: [spec.ioPool.bufferSize, no B]}
- {spec: {ioPool: {bufferSize: 2Gi}}, says: [spec.ioPool.bufferSize, to 1Gi]}
- {spec: {processGroups: []}, says: [spec.processGroups, at least 1]}
- {spec: {processGroups: [{name: a}, {name: b}]}, says: [spec.processGroups, only one axis may omit size]}
- {spec: {processGroups: [{name: a}, {name: a, size: 1}]}, says: [spec.processGroups, rename one]}
- {spec: {processGroups: [{name: $(HOME)}]}, says: ["spec.processGroups[0].name", use letters]}
- spec: {replicas: 2, ranksPerPod: 2, processGroups: [{name: a, size: 2}, {name: b, size: 3}]}
  says: [spec.processGroups, "[2, 3] must multiply to replicas * ranksPerPod = 2 * 2 = 4"]
- spec: {replicas: 4, processGroups: [{name: a}, {name: b, size: 3}]}
  says: [spec.processGroups, "[3] must multiply to a divisor of", "= 4"]
- spec:
    processGroups:
      - {name: a, size: 16384}
      - {name: b, size: 16384}
      - {name: c, size: 16384}
      - {name: d, size: 16384}
      - {name: e, size: 16384}
  says: [sizes must multiply to]
- {spec: {runtime: {resources: {limit: {cpu: 1}}}}, says: [spec.runtime.resources.limit, unknown field]}
- {spec: {template: {spec: {containers: []}}}, says: [spec.template.spec.containers, at least 1]}
- spec: {template: {spec: {containers: [{name: main, args: [train.py]}]}}}
  says: [spec.template.spec.containers, needs a command]
- spec: {template: {spec: {containers: [{name: proxy, command: [proxy]}, {name: trainer}]}}}
  says: [spec.template.spec.containers, needs a command]
- spec: {template: {spec: {containers: [{name: main, command: [train, 20]}]}}}
  says: ["spec.template.spec.containers[0].command[1]", string]
- spec: {template: {spec: {restartPolicy: OnFailure, containers: [{name: main, command: [train]}]}}}
  says: [spec.template.spec.restartPolicy, write Never]
- {name: a-name-of-fifty-nine-characters-is-one-more-than-pods-allow, says: [metadata.name, at most 58]}
- {name: gpt2.small, says: [metadata.name, "letters, digits and '-'"]}
- {name: 7b, says: [metadata.name, starting with a letter]}
- {spec: {checkpoint: {uri: "ftp://host/gpt2"}}, says: [spec.checkpoint, "s3://BUCKET/PREFIX"]}
- {spec: {checkpoint: {uri: gpt2, volume: {nfs: {}}}}, says: [spec.checkpoint, /checkpoints/gpt2]}
- {spec: {checkpoint: {uri: /a/b, volume: {emptyDir: {}}}}, says: [spec.checkpoint, goes with its pod]}
- {spec: {checkpoint: {uri: /a/b, volume: {ephemeral: {}}}}, says: [spec.checkpoint, goes with its pod]}
- {spec: {checkpoint: {uri: /a/b, keep: 0}}, says: [spec.checkpoint.keep]}
- {spec: {recovery: {peerCopies: -1}}, says: [spec.recovery.peerCopies]}
- {spec: {gang: {system: kueue}}, says: [spec.gang, name a LocalQueue]}
- {spec: {activeDeadlineSeconds: 0}, says: [spec.activeDeadlineSeconds]}
- spec: {podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [256]}}]}}
  says: [onExitCodes.values, "255"]
