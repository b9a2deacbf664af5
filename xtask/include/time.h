#pragma once
#include <stddef.h>
struct timespec;
