// The builder defines with this each function of a real library that the stand-in lacks.
#pragma once
#include <cstdio>

#define LACKING(name, status)                                \
  extern "C" __attribute__((weak)) int name() {              \
    fprintf(stderr, "stand-in: " #name " is not simulated\n"); \
    return status;                                           \
  }
