# Performance tracking; docs/benchmarking.md explains each target.

ASV := $(BIN)/python -m asv
ASV_READY := .venv/has-asv $(HOME)/.asv-machine.json
# Each case gets a process, and forking one is far quicker than starting one.
ASV_OPTIONS = --launch-method forkserver --show-stderr $(if $(BENCH),--bench '$(BENCH)')

FACTOR ?= 1.3
COMMITS ?= HEAD --max-count=10
REMOTE ?= origin
RESULTS_BRANCH ?= benchmark-results

.PHONY: scoreboard performance-page bench asv-quick asv-compare asv-site asv-record

scoreboard: .venv/has-peers
	$(BIN)/python -m benchmarks.scoreboard $(ARGS)

performance-page: .venv/has-peers
	$(BIN)/python -m benchmarks.publish

bench: .venv/has-test
	$(BIN)/python -m pytest benchmarks/test_quick.py --benchmark-columns=min,median,rounds $(ARGS)

$(HOME)/.asv-machine.json: | .venv/has-asv
	$(ASV) machine --yes > /dev/null

asv-quick: $(ASV_READY)
	$(ASV) run --python=same --quick --dry-run $(ASV_OPTIONS)

asv-compare: $(ASV_READY)
	$(if $(BASE),,$(error name the commit to compare with: make asv-compare BASE=main))
	$(BIN)/python -m benchmarks.compare '$(BASE)' --factor $(FACTOR) --bench '$(BENCH)'

asv-site: $(ASV_READY)
	benchmarks/history.sh fetch '$(REMOTE)' '$(RESULTS_BRANCH)'
	$(ASV) publish

# A benchmark that fails is recorded as failed, and fails this target only afterwards.
asv-record: $(ASV_READY)
	benchmarks/history.sh fetch '$(REMOTE)' '$(RESULTS_BRANCH)'
	$(ASV) run --skip-existing $(ASV_OPTIONS) '$(COMMITS)'; status=$$?; \
		benchmarks/history.sh push '$(REMOTE)' '$(RESULTS_BRANCH)' && $(ASV) publish && exit $$status

.PHONY: dask-benchmark
dask-benchmark: .venv/has-test .venv/has-peers
	$(BIN)/python -m benchmarks.dask_arrays memory
	$(BIN)/python -m benchmarks.dask_arrays zarr
