#pragma once
void checked_by_its_caller(int n, cudaStream_t s);
void checked_two_calls_up(int n, cudaStream_t s);
void also_bound(int n, cudaStream_t s);
void followed_by_another(int n, cudaStream_t s);
namespace gpu { void forward(int n, cudaStream_t s); }
