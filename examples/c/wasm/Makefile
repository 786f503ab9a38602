# spirula export MODEL --out model.c
# make && node run.mjs input.raw output.raw
# It needs Debian's clang, lld, wasi-libc and libclang-rt-dev-wasm32.
EXPORTS := model_reset model_process model_state_size malloc

model.wasm: model.c model.h
	clang --target=wasm32-wasi -O3 -msimd128 -mexec-model=reactor model.c -o $@ \
		$(foreach name,$(EXPORTS),-Wl,--export=$(name))
