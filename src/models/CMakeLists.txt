stretto_layer(models
  SOURCES
    config_keys.cc config_limits.cc dflash.cc draft_parts.cc eagle3.cc families.cc gemma.cc gemma_assistant.cc
    gemma_layer.cc layers.cc llama.cc llama_layer.cc loader.cc model.cc pass.cc plan.cc qwen3_5.cc rope.cc runner.cc
    scratch.cc vision_tower.cc
  LINKS stretto_cache stretto_checkpoint)
