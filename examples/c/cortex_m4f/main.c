/* Runs a model on a Cortex-M4F. On a real board, the two files would be an ADC and a DAC. */
#include <stdio.h>

#include "model.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define FPU_ACCESS REGISTER(0xE000ED88)
#define TIMER_CONTROL REGISTER(0xE000E010)
#define TIMER_RELOAD REGISTER(0xE000E014)
#define TIMER REGISTER(0xE000E018)
#define INSTRUCTIONS_A_TICK 40 /* the board's clock is 25 MHz, and QEMU counts 1 ns for each */

extern void _start(void);

static void reset(void) {
    FPU_ACCESS |= 0xF << 20;
    __asm__ volatile("dsb; isb");
    _start();
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, /* the top of the stack */
    reset,
};

static model_state state;
static float in[BLOCK * MODEL_INPUTS], out[BLOCK * MODEL_OUTPUTS];

int main(void) {
    FILE *source = fopen("input.raw", "rb"), *target = fopen("output.raw", "wb");
    uint32_t ticks = 0, total = 0;
    if (!source || !target) return puts("Cannot open input.raw or output.raw."), 1;
    TIMER_RELOAD = 0xFFFFFF, TIMER_CONTROL = 5;

    model_reset(&state);
    for (size_t frames; (frames = fread(in, sizeof *in * MODEL_INPUTS, BLOCK, source));) {
        const uint32_t before = TIMER;
        model_process(&state, in, out, frames);
        ticks += (before - TIMER) & 0xFFFFFF, total += frames;
        fwrite(out, sizeof *out * MODEL_OUTPUTS, frames, target);
    }

    if (total) printf("%lu instructions a sample\n", (unsigned long)((uint64_t)ticks * INSTRUCTIONS_A_TICK / total));
    return fclose(target);
}
