/* As on 64-bit Linux. */
#pragma once
#include <stddef.h>
typedef long ssize_t;
typedef long off_t;
typedef long loff_t;
