# llama-cpp-python forces this on, whatever its command line says. No test uses that library, and it is slow to compile.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
