# Write reference.csv, the results of glmnet 5.0 on the problem in test_agreement.py.
# Run `Rscript reference.R` in this directory.
suppressMessages(library(glmnet))
glmnet.control(fdev = 0, devmax = 1)

# The data comes from an integer formula, so that R and Python generate identical values.
n_samples <- 80
n_features <- 12
generate_noise <- function(i, j) {
  ((i * i * 7919 + i * j * 104729 + j * j * j * 1299709) %% 10007) / 10007 - 0.5
}
X <- outer(1:n_samples, 1:n_features, function(i, j) {
  (generate_noise(i, j) + 0.7 * generate_noise(i, 50)) * (1 + j %% 3) + j / 4
})
Y <- outer(1:n_samples, 1:3, function(i, k) {
  2 * X[i, 1] - k * X[i, 2] + 0.5 * X[i, 5] + 3 * generate_noise(i, 60 + k)
})
y <- Y[, 1]
weights <- 1 + (1:n_samples) %% 4
penalty_factors <- c(0, 2, 0.5, 1.5, rep(1, n_features - 4))
upper_bounds <- c(1, rep(0.1, n_features - 1))
fold_ids <- 1 + (1:n_samples * 7) %% 5
lambda <- c(0.5, 0.1, 0.02)

fit_path <- function(y, ..., standardize = FALSE) {
  glmnet(X, y, lambda = lambda, standardize = standardize, thresh = 1e-14, maxit = 1e8, ...)
}
flatten_coef <- function(coefs) as.vector(as.matrix(coefs))
run_cv <- function(...) {
  result <- cv.glmnet(
    X, y, lambda = 2^seq(1, -9, -0.25), foldid = fold_ids, thresh = 1e-14, maxit = 1e8, ...
  )
  c(result$lambda.min, result$lambda.1se, result$cvm, result$cvsd)
}
relaxed_path <- glmnet(X, y, lambda = lambda, standardize = FALSE, thresh = 1e-14, relax = TRUE)

results <- list(
  weights = flatten_coef(coef(fit_path(y, alpha = 0.5, weights = weights))),
  standardize = flatten_coef(coef(fit_path(y, alpha = 0.5, weights = weights, standardize = TRUE))),
  no_intercept = flatten_coef(coef(fit_path(y, alpha = 0.5, intercept = FALSE, standardize = TRUE))),
  penalty_factor = flatten_coef(
    coef(fit_path(y, alpha = 0.5, penalty.factor = penalty_factors, standardize = TRUE))
  ),
  bounds = flatten_coef(
    coef(fit_path(y, alpha = 0.5, lower.limits = -0.3, upper.limits = upper_bounds))
  ),
  joint = unlist(
    lapply(coef(fit_path(Y, alpha = 0.5, family = "mgaussian", standardize = TRUE)), flatten_coef)
  ),
  relax = flatten_coef(coef(relaxed_path, gamma = 0.25)),
  cv = run_cv(standardize = FALSE),
  cv_weighted = run_cv(standardize = TRUE, weights = weights)
)
lines <- sapply(names(results), function(name) {
  paste(c(name, sprintf("%.12g", results[[name]])), collapse = ",")
})
writeLines(lines, "reference.csv")
