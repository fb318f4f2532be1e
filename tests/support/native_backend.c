/* A Triton backend: OUT is IN, which is FP32, as many times over as its first element says.
   Triton's wheel has no headers, so the few functions that it calls are declared here. */

#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef void *Handle, *Error;
enum { HOST = 0, FP32 = 11, FINAL = 1, RELEASE_ALL = 1 };

Error TRITONBACKEND_RequestInputByIndex(Handle request, uint32_t index, Handle *input);
Error TRITONBACKEND_InputBuffer(Handle input, uint32_t index, const void **buffer, uint64_t *size,
                                int *memory_type, int64_t *device);
Error TRITONBACKEND_ResponseNew(Handle *response, Handle request);
Error TRITONBACKEND_ResponseOutput(Handle response, Handle *output, const char *name, int datatype,
                                   const int64_t *shape, uint32_t rank);
Error TRITONBACKEND_OutputBuffer(Handle output, void **buffer, uint64_t size, int *memory_type,
                                 int64_t *device);
Error TRITONBACKEND_ResponseSend(Handle response, uint32_t flags, Error error);
Error TRITONBACKEND_RequestRelease(Handle request, uint32_t flags);
void TRITONSERVER_ErrorDelete(Error error);

#define TRY(call) do { Error error = call; if (error) return error; } while (0)

static Error answer(Handle request, Handle response) {
  Handle input, output;
  const void *given;
  void *wanted;
  uint64_t size;
  int memory_type = HOST;
  int64_t device = 0;
  TRY(TRITONBACKEND_RequestInputByIndex(request, 0, &input));
  TRY(TRITONBACKEND_InputBuffer(input, 0, &given, &size, &memory_type, &device));
  float times;
  memcpy(&times, given, sizeof times);
  int64_t count = (int64_t)times * (size / sizeof(float));
  fputs("the native backend ran\n", stderr);
  TRY(TRITONBACKEND_ResponseOutput(response, &output, "OUT", FP32, &count, 1));
  TRY(TRITONBACKEND_OutputBuffer(output, &wanted, count * sizeof(float), &memory_type, &device));
  for (int index = 0; index < times; index++) memcpy((char *)wanted + index * size, given, size);
  return NULL;
}

Error TRITONBACKEND_ModelInstanceExecute(Handle instance, Handle *requests, uint32_t count) {
  for (uint32_t index = 0; index < count; index++) {
    Handle response;
    TRY(TRITONBACKEND_ResponseNew(&response, requests[index]));
    Error error = answer(requests[index], response);
    TRITONBACKEND_ResponseSend(response, FINAL, error);
    if (error) TRITONSERVER_ErrorDelete(error);
    TRITONBACKEND_RequestRelease(requests[index], RELEASE_ALL);
  }
  return NULL;
}
