#pragma once
#include <sys/types.h>
#include <time.h>
struct sockaddr;
