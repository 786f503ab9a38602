# spirula export MODEL --out model.c
# `make run` reads input.raw and writes output.raw on an emulated board, Arm's MPS2 AN386.
# It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
CC := arm-none-eabi-gcc
CFLAGS := -O2 -mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard -fstack-usage \
	-Wall -Wextra -Wdouble-promotion -DBLOCK=$(or $(BLOCK),32)

firmware.elf: main.c model.o
	$(CC) $(CFLAGS) --specs=nano.specs --specs=rdimon.specs -Wl,--section-start=.vectors=0 $^ -o $@ -lm

run: firmware.elf
	qemu-system-arm -M mps2-an386 -display none -serial none -semihosting -icount shift=0 -kernel $<
