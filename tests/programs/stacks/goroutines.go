// Goroutines that block, grow, shrink, panic and move between threads. Each call of probe prints
// the stack as Go's runtime has it, outermost first.
package main

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"time"
)

var lock sync.Mutex
var lines []string

//go:noinline
func probe() {
	var callers [256]uintptr
	var names []string
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	for more := true; more; {
		var frame runtime.Frame
		if frame, more = frames.Next(); strings.HasPrefix(frame.Function, "main.") {
			names = append([]string{frame.Function}, names...)
		}
	}
	lock.Lock()
	lines = append(lines, strings.Join(names, " "))
	lock.Unlock()
}

//go:noinline
func descend(depth int, then func()) byte {
	var ballast [400]byte
	if depth == 0 {
		then()
	} else {
		ballast[depth] = descend(depth-1, then)
	}
	if depth%8 == 0 {
		probe()
	}
	return ballast[depth/2]
}

//go:noinline
func recovering(depth int) {
	defer func() { recover() }()
	descend(depth, func() { panic("out") })
}

//go:noinline
func producer(queue chan int, done *sync.WaitGroup) {
	for round := 0; round < 6; round++ {
		descend(round*8, func() { queue <- round })
		recovering(round)
		probe()
	}
	done.Done()
}

//go:noinline
func consumer(queue chan int, done *sync.WaitGroup) {
	for round := 0; round < 6; round++ {
		descend(round, func() { <-queue; runtime.Gosched() })
		if round%2 == 0 {
			time.Sleep(time.Millisecond)
		}
		probe()
	}
	done.Done()
}

func main() {
	runtime.GOMAXPROCS(2)
	var done sync.WaitGroup
	queue := make(chan int)
	for pair := 0; pair < 3; pair++ {
		done.Add(2)
		go producer(queue, &done)
		go consumer(queue, &done)
	}
	time.Sleep(2 * time.Millisecond)
	runtime.GC()
	done.Wait()
	probe()
	fmt.Println(strings.Join(lines, "\n"))
}
