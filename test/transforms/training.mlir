// RUN: transroad-opt %s -p expand-updates | filecheck %s --check-prefix SGD
// RUN: transroad-opt %s -p 'expand-updates{adam=true max-grad-norm=1.0}' | filecheck %s --check-prefix ADAM
// RUN: transroad-opt %s -p 'expand-updates{accumulate=2 updates=false}' | filecheck %s --check-prefix WAIT
// RUN: transroad-opt %s -p 'expand-updates{ranks=2},partition-data' | filecheck %s --check-prefix RANKS
// RUN: transroad-opt %s -p 'expand-updates{ranks=2},partition-data{bucket-bytes=128}' | filecheck %s --check-prefix SMALL

!t = tensor<4x8xf32>
ge.variable @w : !t
ge.variable @table : !t
ge.variable @frozen : !t

func.func @main(%dense: !t, %rows: tensor<2x8xf32>, %ids: tensor<2xi64>) {
  ge.gradient @w %dense
  ge.gradient @table %rows, %ids
  func.return
}

// Plain SGD keeps no moments, and writes just the rows of a sparse gradient.
// SGD:      ge.variable @w : tensor<4x8xf32> trained
// SGD:      ge.variable @frozen : tensor<4x8xf32>{{$}}
// SGD-NOT:  {{momentum|ge.assign}}
// SGD:      ge.fence %{{\w+}} final
// SGD:      ge.assign %w,
// SGD:      [[NEW:%\w+]] = ge.scatter {{.*}} at [i0, d1] : (tensor<4x8xf32>, tensor<2x8xf32>
// SGD-NEXT: ge.assign %table, [[NEW]]
// SGD-NOT:  {{frozen|ge.gradient}}

// ADAM:     ge.variable @optimizer.w.step : tensor<f64>
// ADAM:     ge.variable @optimizer.w.exp_avg : tensor<4x8xf32>
// ADAM-NOT: optimizer.frozen
// ADAM:     %clip = ge.minimum

// A call that only accumulates leaves the weights alone.
// WAIT:     ge.variable @optimizer.w.grad
// WAIT-NOT: {{settings|ge.ref @w |ge.ref @table }}

// One exchange, before any write.
// RANKS:     ge.host "opening"
// RANKS-NOT: ge.assign
// RANKS:     ge.all_reduce "group" %dense, %{{\w+}} :
// RANKS-NOT: {{ge.all_reduce|ge.replicated|ge.assign}}
// RANKS:     ge.fence
// RANKS-NEXT: ge.host "vote"

// SMALL-COUNT-2: ge.all_reduce
