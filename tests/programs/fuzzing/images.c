/* Decodes an image with stb_image, whose source is all in its header. */
#include "harness.h"

#define STB_IMAGE_IMPLEMENTATION
#define STBI_MAX_DIMENSIONS 128
#include <stb/stb_image.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int width, height, channels;

    stbi_image_free(stbi_load_from_memory(data, size, &width, &height, &channels, 4));
    return 0;
}
