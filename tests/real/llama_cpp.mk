REAL_SYSTEMS += .tools/llama-cpp/.done

# The tests write the model's GGUF file with the `gguf` package.
.tools/llama-cpp/.done: | .venv/.vllm
	rm -rf $(@D)
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge 'llama.cpp=9222=cpu*'
	$(UV) pip install -q --python .venv --no-deps --target $(@D)/python gguf
	@touch $@
