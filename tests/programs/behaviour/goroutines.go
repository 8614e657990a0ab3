// Goroutines that grow their stacks, are preempted by signals, and recover from a fault.
package main

import (
	"fmt"
	"runtime"
)

func fibonacci(n int) int {
	if n < 2 {
		return n
	}
	return fibonacci(n-1) + fibonacci(n-2)
}

func fault() (message string) {
	defer func() { message = fmt.Sprint(recover()) }()
	var nothing *int
	return fmt.Sprint(*nothing)
}

func main() {
	results := make(chan int)
	for i := 0; i < 8; i++ {
		go func(n int) { results <- fibonacci(n) }(20 + i)
	}
	runtime.GC()
	total := 0
	for i := 0; i < 8; i++ {
		total += <-results
	}
	fmt.Println(total, fault())
	fmt.Println("ok")
}
