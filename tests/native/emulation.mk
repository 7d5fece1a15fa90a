# Builds driver.cpp for the emulated instruction sets. emulation.py runs it from the repository's root.
OUT := build/emulated
FLAGS := -std=c++20 -ffp-contract=off -pthread -MMD -MP -Icsrc -DKVTIDE_ISA=emulated
SIMDE := g++ -mavx2 -mfma -mf16c -Wno-psabi -DKVTIDE_EMULATED -include tests/native/simde_avx512.h

CXX_x86 := g++
CXX_neon := aarch64-linux-gnu-g++ -march=armv8.2-a+dotprod
CXX_avx512 := $(SIMDE)
CXX_avx512_vnni := $(SIMDE) -DKVTIDE_EMULATED_VNNI

$(OUT)/neon: $(addprefix $(OUT)/neon.,driver.o kernels.o attention.o)
	$(CXX_neon) -static -pthread $^ -o $@

$(OUT)/avx512 $(OUT)/avx512_vnni: $(OUT)/%: $(OUT)/%.kernels.o $(OUT)/%.attention.o $(OUT)/x86.driver.o
	$(CXX_x86) -pthread $^ -o $@

# Only the kernels take long enough to run to be worth optimizing.
$(OUT)/%.driver.o: tests/native/driver.cpp tests/native/emulation.mk
	$(CXX_$*) $(FLAGS) -c $< -o $@

$(OUT)/%.kernels.o: csrc/kernels/table.cpp tests/native/emulation.mk
	$(CXX_$*) $(FLAGS) -O1 -c $< -o $@

$(OUT)/%.attention.o: csrc/kernels/attention/table.cpp tests/native/emulation.mk
	$(CXX_$*) $(FLAGS) -O1 -c $< -o $@

-include $(wildcard $(OUT)/*.d)
