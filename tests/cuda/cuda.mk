# The cupy backend; docs/gpu-development.md explains each target.

.PHONY: test-cuda gpu-check gpu-sanitize asv-gpu gpu-ready

test-cuda: .venv/has-test-cuda
	PYTHONPATH=$(CURDIR)/tests/cuda/stand_in $(BIN)/python -m pytest tests/cuda \
		--numprocesses auto --dist worksteal $(ARGS)

# A GPU machine's own Python is used as it is, with this checkout on the path.
GPU_PATH = PYTHONPATH=$(CURDIR):$(CURDIR)/backends:$$PYTHONPATH
GPU_PYTHON = $(GPU_PATH) $(PYTHON)

gpu-ready:
	$(GPU_PYTHON) -c 'import convdispatch as cd, sys; \
		sys.exit(next(each.reason for each in cd.list_backends() if each.name == "cupy"))'

# Each step has a time limit and runs even if the other fails. Results are written as they come.
gpu-check: gpu-ready
	status=0; \
	OMP_NUM_THREADS=1 $(GPU_PATH) timeout 230 $(PYTHON) -m pytest --quiet tests/cuda \
		--numprocesses auto --maxprocesses 8 --dist worksteal || status=1; \
	$(GPU_PATH) timeout 230 $(PYTHON) -m benchmarks.scoreboard.gpu $(ARGS) || status=1; \
	exit $$status

gpu-sanitize: gpu-ready
	$(GPU_PATH) compute-sanitizer --error-exitcode 1 $(PYTHON) -m pytest --quiet \
		tests/cuda/test_kernels.py tests/cuda/test_transforms.py $(ARGS)

asv-gpu: gpu-ready
	test -e $(HOME)/.asv-machine.json || $(PYTHON) -m asv machine --yes > /dev/null
	CONVDISPATCH_ASV_GPU=1 $(GPU_PYTHON) -m asv run --python=same --launch-method spawn \
		--show-stderr --set-commit-hash $$(git rev-parse HEAD) --bench '$(or $(BENCH),^gpu\.)' $(ARGS)
