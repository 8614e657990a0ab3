/* Parses a document with libxml2. */
#include "harness.h"

#include <libxml/parser.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int quiet = XML_PARSE_NOERROR | XML_PARSE_NOWARNING | XML_PARSE_NONET;

    xmlFreeDoc(xmlReadMemory((const char *)data, size, NULL, NULL, quiet));
    return 0;
}
