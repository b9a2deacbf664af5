/* The few standard declarations that the API headers need, for any target, from any host. */
#pragma once
typedef __SIZE_TYPE__ size_t;
#define NULL ((void *)0)
