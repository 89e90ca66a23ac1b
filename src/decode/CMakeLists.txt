stretto_layer(decode
  SOURCES
    block_policy.cc canvas_diffusion.cc constraint.cc cost_model.cc decoder.cc draft_tree.cc guide.cc masked_diffusion.cc
    methods.cc model_drafter.cc ngram_drafter.cc sampler.cc self_drafter.cc sequence.cc speculation.cc
    standard_denoiser.cc turbo_denoiser.cc
  LINKS stretto_grammar stretto_models)
