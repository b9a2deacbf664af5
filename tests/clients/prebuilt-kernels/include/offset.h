#pragma once

// What the launcher's kernel adds to each element.
constexpr float OFFSET = 100;
